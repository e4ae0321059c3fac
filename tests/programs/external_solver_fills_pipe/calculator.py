import subprocess
import sys

SOLVER = "import sys\nfor i in range(1, int(sys.argv[1])): print('scf cycle', i, 'energy', -1 + 1 / i)"


class ExternalCalculator:
    def energy(self, cycles):
        command = [sys.executable, "-I", "-S", "-c", SOLVER, str(cycles)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            child.wait()  # HERE
            return float(child.stdout.read().split()[-1])
