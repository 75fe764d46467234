"""Counting a process's ggml buffers, through a library that is loaded before ggml."""

import os
import subprocess
import sys
from pathlib import Path

from tests.rig.servers import Server

_COUNTER = r"""
#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

typedef struct { void *functions[14]; } Interface;

static void *mark(char sign, const char *function) {
    char name[64];
    snprintf(name, sizeof name, "buffers-%d", getpid());
    FILE *file = fopen(name, "a");
    fputc(sign, file);
    fclose(file);
    return dlsym(dlopen("libggml-base.so.1", RTLD_NOW | RTLD_NOLOAD), function);
}

void *ggml_backend_buffer_init(void *type, Interface interface, void *context, size_t size) {
    void *(*own)(void *, Interface, void *, size_t) = mark('+', __func__);
    return own(type, interface, context, size);
}

void ggml_backend_buffer_free(void *buffer) {
    if (buffer) ((void (*)(void *))mark('-', __func__))(buffer);
}
"""
SCRIPT = """
import sys, threading
from lookup_cli.api import Model, Sampling, Speculation

model = Model(sys.argv[1])
session = model.session(Speculation(spec_type="draft-model", draft_model=sys.argv[1]))
unfinished = iter(session.generate("abc", max_tokens=400, sampling=Sampling(ignore_eos=True)))
next(unfinished)
def tokenize():
    try:
        while True:
            model.tokenize("abc " * 999)
    except Exception:
        pass
threading.Thread(target=tokenize, daemon=True).start()
"""


def library_of(source):
    compiling = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-xc", "-", "-o", "preloaded.so"]
    subprocess.run(compiling, input=source, text=True, check=True)
    return str(Path("preloaded.so").resolve())


def left_at_exit(way, model):
    """Run a program to its end. Return its status, the buffers that it made, and those it left."""
    env = os.environ | {"LD_PRELOAD": library_of(_COUNTER)}
    if way == "serve":
        with Server("-m", model, "--spec-type", "none", env=env) as server:
            server.http.post(
                "/completion", json={"prompt": "abc", "n_predict": 2}
            ).raise_for_status()
            status, process = server.stop()[0], server.process
    else:
        line = (
            ["-m", "lookup_cli", *way.split(), "-m", model]
            if way != "script"
            else ["-c", SCRIPT, model]
        )
        process = subprocess.Popen([sys.executable, *line], env=env, stdout=subprocess.PIPE)
        if "--ignore-eos" in way:
            process.stdout.read(1)
            process.terminate()
        process.communicate()
        status = process.returncode
    marks = Path(f"buffers-{process.pid}").read_text()
    return status, marks.count("+"), marks.count("+") - marks.count("-")
