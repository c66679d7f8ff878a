"""stopwatch.py MEMORY_CAP WORDS prints the seconds and peak memory of `python WORDS`.

A process inherits its parent's memory as its first peak, so this small one stands between it and the benchmark.
"""

import resource
import subprocess
import sys
import time

if cap := int(sys.argv[1]):
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
start = time.perf_counter()
subprocess.run([sys.executable, *sys.argv[2:]], stdout=sys.stderr, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
