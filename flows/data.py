"""Shows the data as it was read: its layout, its lengths, and the first rows as the model will see them."""

from flows.launch.arguments import config_from_arguments, run_command
from stages.data.preview import print_preview


def main() -> None:
    print_preview(config_from_arguments("flows.data", __doc__))


if __name__ == "__main__":
    run_command(main)
