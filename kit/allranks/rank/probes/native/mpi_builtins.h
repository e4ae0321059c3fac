/* What Python calls around each of mpi4py's methods. These are builtin functions, which cost a tenth of ctypes' calls. */
#pragma once
#include "mpi_guard.h"

static Object *none(void) { return Py_BuildValue(""); }

static Object *give_stack_key(Object *module, Object *nothing) { return PyLong_FromUnsignedLongLong(stack_key()); }

static Object *set_context(Object *module, Object *arguments) {
  unsigned long long site;
  if (!PyArg_ParseTuple(arguments, "Kip", &site, &context.flags, &context.is_pickled)) return NULL;
  context.site = site, context.disguise.is_used = 0;
  return none();
}

static Object *clear_context(Object *module, Object *nothing) {
  context.site = context.flags = context.is_pickled = context.disguise.is_used = 0;
  return none();
}

/* A collective on Python objects is one record, whatever calls mpi4py makes for it. Returns MPI's code. */
static Object *begin_pickled(Object *module, Object *arguments) {
  unsigned long long handle;
  Collective call = {.count = -1, .type = NO_TYPE};
  if (!PyArg_ParseTuple(arguments, "KyyIi", &handle, &call.name, &call.reduction, &call.root, &call.style)) return NULL;
  MPI_Comm comm = (MPI_Comm)(uintptr_t)handle;
  void *state = PyEval_SaveThread(); /* the guard may hold the call */
  int code = enter_on(comm, traced(comm), call, &context.outer);
  PyEval_RestoreThread(state);
  context.depth = INNER;
  return Py_BuildValue("i", code);
}

static Object *end_pickled(Object *module, Object *arguments) {
  int code;
  if (!PyArg_ParseTuple(arguments, "i", &code)) return NULL;
  context.depth = OUTER;
  conclude(context.outer, code);
  return none();
}

/* Call this with the GIL. */
int allranks_add_builtins(Object *module) {
  static Builtin builtins[] = {
      {"stack_key", give_stack_key, TAKES_NOTHING},    {"set_context", set_context, TAKES_TUPLE},
      {"clear_context", clear_context, TAKES_NOTHING}, {"begin_pickled", begin_pickled, TAKES_TUPLE},
      {"end_pickled", end_pickled, TAKES_TUPLE},       {NULL},
  };
  return PyModule_AddFunctions(module, builtins);
}
