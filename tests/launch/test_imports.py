"""What the commands load, which only a fresh process shows."""

import subprocess
import sys


def test_the_commands_import_nothing_heavy():
    program = (
        "import sys, distbench.commands.check, distbench.commands.compare,"
        "distbench.commands.report, distbench.commands.dashboard;"
        "print(sorted({'torch', 'wandb', 'hydra', 'plotly'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
