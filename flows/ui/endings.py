"""These functions give a flow run its final state, from the command line and from a deployment alike."""

from prefect.client.schemas.objects import State
from prefect.states import Failed

from conf.schema import Config
from conf.secrets import scrub
from flows.health.findings import standing_collapse
from flows.process.errors import Collapsed, gist, printable
from flows.store.directory import RunDirectory

COLLAPSED = "Collapsed"


def failed_by(error: BaseException, config: Config) -> State:
    name = COLLAPSED if isinstance(error, Collapsed) else "Failed"
    return Failed(name=name, message=printable(scrub(gist(error), config)))


def collapsed(directory: RunDirectory, config: Config) -> State | None:
    """Return the state of a finished run that ended in a collapse. Its type is Failed, so that it is not green."""
    finding = standing_collapse(directory)
    return Failed(name=COLLAPSED, message=printable(scrub(finding.describe(), config))) if finding else None
