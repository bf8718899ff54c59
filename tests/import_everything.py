"""Imports every module of a package, so that an undeclared dependency fails even where no test reaches it."""

import importlib
import pkgutil
import sys

# Such a module is imported only when it is needed.
OF_AN_EXTRA = {"treadle.flowaudio.app", "treadle.trainloop.data.shards.parquet", "treadle.videotokenizer.diffusers_vae"}

package = importlib.import_module(sys.argv[1])
for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
    if not module.name.endswith("__main__") and module.name not in OF_AN_EXTRA:
        importlib.import_module(module.name)
