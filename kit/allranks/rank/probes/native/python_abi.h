/* What the shim uses of Python's stable ABI. So it needs no headers of Python's, and one build serves all versions. */
#pragma once

typedef struct Object Object;

/* PyMethodDef, with METH_VARARGS and METH_NOARGS */
typedef struct {
  const char *name;
  Object *(*function)(Object *module, Object *arguments);
  int convention;
  const char *docstring;
} Builtin;
enum { TAKES_TUPLE = 1, TAKES_NOTHING = 4 };

/* Weak, since the shim is linked without Python: the process that loads it has these. */
#define FROM_PYTHON __attribute__((weak))

FROM_PYTHON int PyModule_AddFunctions(Object *module, Builtin *builtins);
FROM_PYTHON int PyArg_ParseTuple(Object *arguments, const char *format, ...);
FROM_PYTHON Object *Py_BuildValue(const char *format, ...);
FROM_PYTHON Object *PyLong_FromUnsignedLongLong(unsigned long long number);
FROM_PYTHON Object *PyDict_GetItemString(Object *dictionary, const char *key);
FROM_PYTHON Object *PyEval_GetGlobals(void);
FROM_PYTHON void *PyGILState_GetThisThreadState(void);
FROM_PYTHON void *PyEval_SaveThread(void);
FROM_PYTHON void PyEval_RestoreThread(void *state);
