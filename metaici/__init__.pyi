from .certificate import Certificate as Certificate
from .control.env import make_env as make_env
from .controllers import PID as PID
from .controllers import Gain as Gain
from .controllers import LinearController as LinearController
from .data.collect import collect as collect
from .data.collect import sample_transitions as sample_transitions
from .data.episode import Episode as Episode
from .errors import FitError as FitError
from .errors import FitWarning as FitWarning
from .evaluation import fit_percent as fit_percent
from .files import load as load
from .fitting import fit as fit
from .fitting import meta_fit as meta_fit
from .learning.context import Context as Context
from .learning.maml import MAML as MAML
from .loops import close_loop as close_loop
from .loops import open_loop as open_loop
from .model import Model as Model
from .operators.conformance import check_operator as check_operator
from .operators.contract import Operator as Operator
from .operators.ren import REN as REN
from .operators.state_space import StateSpace as StateSpace
from .prior import Prior as Prior

__version__: str
