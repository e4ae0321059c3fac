"""Tell the user's variables from those that Python and IPython keep in the same namespace."""

import re

# IPython's history, such as _, _i3, _3 and Out, and Python's own names, such as __builtins__.
NOT_THE_USERS = re.compile(r"_{1,3}|_i{1,3}|_i?\d+|_[iod]h|In|Out|__\w+__")
