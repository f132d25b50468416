"""Work that is the same in hundreds of tests, and is done once in each process that runs them."""

import copy
import re
from pathlib import Path

from distbench.config import compose


def remember_compositions():
    """Hydra takes 0.1 s to compose conf/. With a file of the user's, it still composes each time."""
    hydra_compose, composed = compose.compose, {}

    def remembering(name, overrides):
        *selections, search_path = overrides
        folders = {Path(folder) for folder in re.findall("'file://(.*?)'", search_path)}
        if not folders or any(any(folder.iterdir()) for folder in folders - {compose.conf_dir()}):
            return hydra_compose(name, overrides)
        if (key := (name, *selections)) not in composed:
            composed[key] = hydra_compose(name, overrides)
        return copy.deepcopy(composed[key])

    compose.compose = remembering
