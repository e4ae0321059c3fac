"""Small programs that look closely at their process, or end in an unusual way."""

import textwrap
from dataclasses import dataclass, field


@dataclass
class Program:
    source: str
    words: tuple = ("job.py",)  # what follows `python`
    files: dict = field(default_factory=dict)
    before: str = ":"  # a shell command, such as `ulimit`

    def __post_init__(self):
        self.files = {"job.py": textwrap.dedent(self.source).lstrip("\n"), **self.files}


AS_MODULE = ("-m", "job")
SHOW_MAIN = """
    import sys
    print(sorted(globals()), __name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__)
    print(type(__builtins__), sys.argv, sys.path[0], sys.modules["__main__"].__dict__ is globals())
"""
PICKLE_AT_EXIT = """
    import atexit, pathlib, pickle
    class State: pass
    atexit.register(lambda: pathlib.Path("checkpoint").write_bytes(pickle.dumps(State())))
"""
SHADOWING = ["random", "queue", "json", "socket", "logging", "signal", "select", "inspect", "types", "email", "token"]

CORPUS = {
    # What the program is
    "main": Program(SHOW_MAIN, ("job.py", "--out", "-m", "--", "a b", "")),
    "main_as_module": Program(SHOW_MAIN, (*AS_MODULE, "--abort")),
    "main_of_package": Program("", ("-m", "kit"), {"kit/__init__.py": "", "kit/__main__.py": "print(__spec__.name)"}),
    "main_of_folder": Program("", ("app",), {"app/__main__.py": "import sys\nprint(sys.argv, sys.path[0], __file__)"}),
    "symbolic_link": Program(
        "import sys\nprint(sys.path[0], __file__)", ("bin/x",), before="mkdir bin; ln -s ../job.py bin/x"
    ),
    "builtins": Program("__builtins__.print('hello')"),
    "safe_path": Program(
        "import sys, helper\nprint(sys.path[0])",
        files={"lib/helper.py": ""},
        before="export PYTHONSAFEPATH=1 PYTHONPATH=lib:$PYTHONPATH",
    ),
    "own_modules_named_like_the_standard_library's": Program(
        f"print([getattr(__import__(name), 'OURS', False) for name in {SHADOWING}])",
        files={f"{name}.py": "OURS = True" for name in SHADOWING},
    ),
    "own_module_named_like_ours": Program("import psutil\nprint(psutil.OURS)", files={"psutil.py": "OURS = True"}),
    "future_import": Program("def f(x: int): pass\nprint(f.__annotations__)"),
    "latin_1": Program("", ("latin.py",), before=r"printf '# coding: latin-1\nprint(ascii(\"\351\"))' > latin.py"),
    "environment": Program("import os\nprint(sorted(item for item in os.environ.items() if item[0] != '_'))"),
    "standard_input": Program("print(input())", before="echo typed > input; exec < input"),
    "closed_standard_input": Program("import sys\nprint(sys.stdin)", before="exec <&-"),
    "closed_standard_error": Program("import sys\nprint(sys.stderr, open('new', 'w').fileno())", before="exec 2>&-"),
    "threads_and_handlers": Program("""
        import faulthandler, logging, signal, sys, threading, warnings
        print(threading.active_count(), faulthandler.is_enabled(), logging.root.handlers, sys.gettrace())
        print([signal.getsignal(number) for number in range(1, 32)], signal.pthread_sigmask(signal.SIG_BLOCK, []))
        print(sys.excepthook is sys.__excepthook__, open("new", "w").fileno())
        warnings.warn("old", DeprecationWarning)
    """),
    # Children
    "wait_for_all_children": Program("""
        import os
        for _ in range(2):
            if os.fork() == 0:
                os._exit(0)
        try:
            while True:
                os.wait()
        except ChildProcessError:
            print("none left")
    """),
    "forked_child_fails": Program("""
        import os
        if os.fork() == 0:
            raise ValueError("in the child")
        print(os.wait()[1])
    """),
    "children_by_psutil": Program("import psutil\nprint(psutil.Process().children(recursive=True))"),
    "pools": Program("""
        import multiprocessing
        def square(x):
            return x * x
        if __name__ == "__main__":
            for method in ("fork", "spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.map(square, range(3)))
    """),
    "inherited_descriptors": Program("import os\nos.system('ls /proc/self/fd')"),
    # Descriptors and limits
    "closerange": Program("""
        import os, time
        os.closerange(3, 4096)
        files = [open(f"file-{number}", "w") for number in range(30)]
        time.sleep(0.3)
        print([file.write("mine") for file in files], files[0].fileno())
    """),
    "redirected_output": Program("""
        import os, sys
        os.dup2(os.open("log", os.O_CREAT | os.O_WRONLY), 2)
        sys.stdout = sys.stderr
        print("into the log")
        raise KeyError(1)
    """),
    "file_size_limit": Program("print('hello')", before="ulimit -f 4000"),
    "descriptor_limit": Program("print(open('new', 'w').fileno())", before="ulimit -n 64"),
    "memory_limit": Program("print(len(bytes(50 << 20)))", before="ulimit -v 400000"),
    "changes_its_folder": Program("import os\nos.mkdir('new')\nos.chdir('new')\nopen('file', 'w').write(__file__)"),
    # Ways out
    "status": Program("raise SystemExit(7)"),
    "message_as_status": Program("import sys\nsys.exit('no data')"),
    "chained_exception": Program("try:\n    1 / 0\nexcept Exception as error:\n    raise ValueError('bad') from error"),
    "exception_in_module": Program("raise ValueError('bad')", AS_MODULE),
    "exception_that_cannot_be_shown": Program("class Odd(Exception):\n    __str__ = __repr__ = None\nraise Odd"),
    "syntax_error": Program("print('hello'\n"),
    "keyboard_interrupt": Program("raise KeyboardInterrupt"),
    "own_excepthook": Program("""
        import sys, traceback
        sys.excepthook = lambda kind, error, trace: print(kind, traceback.format_tb(trace))
        1 / 0
    """),
    "os_exit": Program("import atexit, os\natexit.register(print, 'never')\nprint('out', flush=True)\nos._exit(3)"),
    "exec": Program("import os\nos.execvp('sh', ['sh', '-c', 'ls /proc/self/fd; exit 5'])"),
    "failed_exec": Program("import os\ntry:\n    os.execv('nothing', ['nothing'])\nexcept OSError as e:\n    print(e)"),
    "terminated": Program("import os, signal\nos.kill(os.getpid(), signal.SIGTERM)"),
    "segmentation_fault": Program("import ctypes\nctypes.string_at(0)"),
    "signal_to_its_group": Program("""
        import os, signal
        signal.signal(signal.SIGUSR1, lambda *_: print("caught"))
        os.killpg(0, signal.SIGUSR1)
    """),
    "pickle_at_exit": Program(PICKLE_AT_EXIT),
    "pickle_at_exit_of_module": Program(PICKLE_AT_EXIT, AS_MODULE),
    "order_at_exit": Program("""
        import atexit, threading, time
        class Last:
            def __del__(self):
                print("destructor")
        last, unclosed = Last(), open("unclosed", "w")
        unclosed.write("flushed at exit")
        atexit.register(lambda: print("hook", threading.active_count()))
        atexit.register(lambda: 1 / 0)
        threading.Thread(target=lambda: (time.sleep(0.2), print("thread"))).start()
    """),
    "unclosed_file_after_exception": Program("file = open('unclosed', 'w')\nfile.write('kept')\n1 / 0"),
}
