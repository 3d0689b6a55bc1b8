"""The kit for writing an adapter. The built-in adapters use nothing else of hvdrl but its public functions.

`docs/adapters.md` is its manual.
"""

from hvdrl.adapter.adapter import Adapter
from hvdrl.adapter.conformance import check_conformance
from hvdrl.adapter.rollouts import Rollouts
from hvdrl.adapter.session import Session
from hvdrl.adapter.sooner import Sooner
from hvdrl.base.fingerprint import fingerprint
from hvdrl.base.frames import user_frames
from hvdrl.base.messages import warn
from hvdrl.base.patches import Patches
from hvdrl.comm.group import Group
from hvdrl.data.axis import Axis
from hvdrl.data.streams import derive as derive_seed
from hvdrl.host.cuda import prepare_thread
from hvdrl.report.names import as_number
from hvdrl.resume.loop import Loop
from hvdrl.resume.replay import Replay, Share
from hvdrl.resume.schedule import Schedule
from hvdrl.resume.states import Attributes, Pickled, Shapes
from hvdrl.resume.variables import Variables
from hvdrl.sync.normalisers import Moments
from hvdrl.sync.normalisers import merge as merge_moments

__all__ = [
    "Adapter",
    "Attributes",
    "Axis",
    "Group",
    "Loop",
    "Moments",
    "Patches",
    "Pickled",
    "Replay",
    "Rollouts",
    "Schedule",
    "Session",
    "Shapes",
    "Share",
    "Sooner",
    "Variables",
    "as_number",
    "check_conformance",
    "derive_seed",
    "fingerprint",
    "merge_moments",
    "prepare_thread",
    "user_frames",
    "warn",
]
