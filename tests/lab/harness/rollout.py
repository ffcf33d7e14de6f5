"""A shape of the lab: the head and the compute node, on the image that has Python for Ansible."""

from .debian import RUNTIME_PACKAGES
from .machines import Lab


class Rollout(Lab):
    OPTION = "with --rollout"
    ONLY_RELEASE = 13
    MORE_PACKAGES = RUNTIME_PACKAGES
