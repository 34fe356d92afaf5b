from .plots import cumulative_bars as cumulative_bars
from .plots import curves as curves
from .plots import dots as dots
from .plots import violins as violins
from .report import Report as Report
from .views import View as View
from .views import sample_view as sample_view
from .views import token_view as token_view
