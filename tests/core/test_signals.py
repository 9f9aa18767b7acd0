import subprocess
import sys

PROGRAM = """
import signal, time
from weightsmith.core.signals import unwind_on_sigterm

class Finalised:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

unwind_on_sigterm()
Finalised()
time.sleep(30)
"""


def test_a_sigterm_that_lands_in_a_finaliser_still_ends_the_process_quietly():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (143, b"")
