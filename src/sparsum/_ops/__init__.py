"""The operations, one family a file. Importing a family registers it in the dispatch tables."""

import importlib
import pkgutil

for _family in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_family.name)
