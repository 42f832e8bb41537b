"""A trainer recomputes as many layers as it is told, and gets the same bits with any number."""

import pytest
import torch

from tests.engines.support import first_gradients, make, train
from tests.models.tiny import save_tiny

pytestmark = pytest.mark.usefixtures("alone")


@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("qwen3_moe", {"zero_stage": 3})])
def test_only_the_first_layers_run_twice_and_no_bit_changes(tmp_path, kind, settings):
    save_tiny(tmp_path, kind)
    gradients = []
    for recomputed in (0, 1, 2):
        trainer, calls = make("trainer", tmp_path, recomputed_layers=recomputed, **settings), []
        for number, layer in enumerate(trainer.network.decoder.layers[:2]):
            layer.self_attn.register_forward_pre_hook(lambda *_, number=number, calls=calls: calls.append(number))
        passes = []
        trainer.network.register_forward_pre_hook(lambda *_, passes=passes: passes.append(None))
        train(trainer)
        assert [calls.count(number) / len(passes) for number in (0, 1)] == [1 + (recomputed > 0), 1 + (recomputed > 1)]
        gradients.append(first_gradients(trainer))
    for other in gradients[1:]:
        assert all(torch.equal(other[name], gradient) for name, gradient in gradients[0].items())
