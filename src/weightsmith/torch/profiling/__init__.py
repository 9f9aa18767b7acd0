"""What a model costs, module by module: parameters, multiply-accumulates and training memory."""

from weightsmith.torch.profiling.costs import ModuleCost, Profile
from weightsmith.torch.profiling.measuring import profile

__all__ = ["ModuleCost", "Profile", "profile"]
