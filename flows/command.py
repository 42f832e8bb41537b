"""Run one of Rota's commands. `rota COMMAND` is `python -m flows.COMMAND`."""

from flows.launch.arguments import run_command
from flows.launch.commands import dispatch


def main() -> None:
    run_command(dispatch)


if __name__ == "__main__":
    main()
