"""Training that goes on while workers come and go."""

from roundel._errors import HostsUpdatedInterrupt
from roundel.elastic._loop import run
from roundel.elastic._sampler import ElasticSampler
from roundel.elastic._state import ObjectState, State
from roundel.elastic._torch_state import TorchState

__all__ = ["ElasticSampler", "HostsUpdatedInterrupt", "ObjectState", "State", "TorchState", "run"]
