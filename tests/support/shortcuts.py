"""Work that is the same in hundreds of tests, and is done once in each process that runs them."""

from distbench.config import compose


def remember_compositions():
    """Following the defaults lists is half of composing. With a user's folder, it is still done each time."""
    read_layers, known = compose.read_layers, {}

    def remembering(name, selections, config_dir):
        key = (name, *(selection.input_line for selection in selections))
        if config_dir is not None:
            return read_layers(name, selections, config_dir)
        if key not in known:
            known[key] = read_layers(name, selections, None)
        return known[key]

    compose.read_layers = remembering
