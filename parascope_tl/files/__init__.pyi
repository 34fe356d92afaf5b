from .cache import Cache as Cache
from .tables import read_table as read_table
