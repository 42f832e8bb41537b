"""Show the data as it was read: its layout, its lengths, and the first rows as the model will see them."""

from contextlib import closing

from flows.launch.arguments import config_from_arguments, run_command
from stages.data.preview import print_preview
from stages.rollout.processes import UserCode


def main() -> None:
    config = config_from_arguments("flows.data", __doc__)
    if not config.rollout.is_multi_turn:
        print_preview(config)
        return
    with closing(UserCode(config)) as code:
        described = code.described
    print_preview(config, lambda row: described.tools_of.get(described.environment_of(row), []))


if __name__ == "__main__":
    run_command(main)
