"""Tell the user's variables from those that Python and IPython keep in the same namespace."""

import re

# IPython's history, such as _, _i3, _3 and Out, and Python's own names, such as __builtins__.
# ipyparallel also keeps the request that it is serving among them, under the message's id.
NOT_THE_USERS = re.compile(r"_[0-9a-f]{8}_[0-9a-f]{24}_\w+|_{1,3}|_i{1,3}|_i?\d+|_[iod]h|In|Out|__\w+__")
