"""Show the data as it was read: its layout, its lengths, and the first rows as the model will see them."""

from flows.launch.arguments import config_from_arguments, run_command
from flows.launch.previewing import show_data


def main() -> None:
    show_data(config_from_arguments("flows.data", __doc__))


if __name__ == "__main__":
    run_command(main)
