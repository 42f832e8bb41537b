"""Python imports this file as it starts. It installs the pretend GPU once the process has imported torch."""

import sys
from importlib.machinery import PathFinder


class AfterTorch:
    """This finder leaves a process that never imports torch, such as the driver, as light as it was."""

    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None:
            return None
        load_torch = spec.loader.exec_module

        def load_and_install(module):
            load_torch(module)
            from tests.pretend_gpu.install import install

            install()

        spec.loader.exec_module = load_and_install
        return spec


sys.meta_path.insert(0, AfterTorch())
# Their kernels need a real GPU, so the pretend machine does not have them.
sys.modules["sglang"] = sys.modules["liger_kernel"] = None
