from .encoders import Encoder as Encoder
from .fitting import fit_probe as fit_probe
from .fitting import measure_probe as measure_probe
from .probe import Origin as Origin
from .probe import Probe as Probe
from .solvers import Recipe as Recipe
