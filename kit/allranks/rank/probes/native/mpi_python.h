/* Where the calling thread stands in Python, for calls that come from a C library.
 *
 * Such a library may hold the GIL or not, and may hold locks for which the GIL's owner waits. So its thread never runs
 * Python code, and never waits for a GIL that it has not got. It only reads its own frames, which stand still during
 * the call. A stack that is new is described by another thread, which it waits for only so long, and to which it lends
 * the GIL where that is safe. */
#pragma once
#include "mpi_describe.h"
#include "python_abi.h"

enum { MOST_STACKS = 4096, STACK_SLOTS = 2 * MOST_STACKS };
#define PATIENCE_NS 2000000000LL

/* As in probes/mpi/python_stacks.py. probes/interpreter.py explains the offsets. */
static struct Interpreter {
  int64_t cframe, current_frame, previous, instruction;
  void *(*running_state)(void); /* its name depends on the version */
  uint64_t (*describe)(uintptr_t thread);
} python;

static struct KnownStack {
  uint64_t key, site;
} known_stacks[STACK_SLOTS];
static int known_count;
static pthread_mutex_t stacks_lock = PTHREAD_MUTEX_INITIALIZER;

static void *pointer_at(void *object, int64_t offset) { return *(void **)((char *)object + offset); }

/* A hash of the instruction that each Python frame of this thread stands at. It is 0 if there are none. */
static uint64_t stack_key(void) {
  void *state = python.describe ? PyGILState_GetThisThreadState() : NULL;
  if (state && python.cframe) state = pointer_at(state, python.cframe);
  if (!state) return 0;
  uint64_t key = 0;
  for (void *frame = pointer_at(state, python.current_frame); frame; frame = pointer_at(frame, python.previous))
    key = mix(key, (uintptr_t)pointer_at(frame, python.instruction));
  return key;
}

/* Also forgets the known stacks, whose keys hold only while Python keeps their code. */
void allranks_use_python(const struct Interpreter *interpreter) {
  pthread_mutex_lock(&stacks_lock);
  python = *interpreter;
  if (known_count) memset(known_stacks, 0, sizeof known_stacks);
  known_count = 0;
  pthread_mutex_unlock(&stacks_lock);
}

static int has_users_threads;

void allranks_note_users_threads(int are_any) { has_users_threads = are_any; }

/* A library that holds the GIL may count on it to keep other threads out. h5py has a lock for that, called `phil`. */
static int may_lend_gil(void) {
  Object *globals = PyEval_GetGlobals();
  return !has_users_threads || (globals && PyDict_GetItemString(globals, "phil"));
}

/* The slot that holds a key, or else the empty one for it. */
static struct KnownStack *slot_of(uint64_t key) {
  uint64_t index = (key >> 1) % STACK_SLOTS;
  while (known_stacks[index].key && known_stacks[index].key != key) index = (index + 1) % STACK_SLOTS;
  return &known_stacks[index];
}

/* Of the two threads that share one, the last to leave frees it. */
typedef struct {
  uintptr_t thread;
  uint64_t site;
  int has_one_left;
} StackRequest;

static void *answer_request(void *argument) {
  StackRequest *request = argument;
  request->site = python.describe(request->thread);
  if (__atomic_exchange_n(&request->has_one_left, 1, __ATOMIC_ACQ_REL)) free(request);
  return NULL;
}

/* The site of this thread's stack, or 0 if Python cannot be asked, or does not answer in time. */
static uint64_t ask_for_site(void) {
  int holds_gil = python.running_state() == PyGILState_GetThisThreadState();
  if (holds_gil && !may_lend_gil()) return 0;
  StackRequest *request = calloc(1, sizeof *request);
  if (!request) return 0;
  request->thread = (uintptr_t)pthread_self();
  pthread_t helper;
  if (pthread_create(&helper, NULL, answer_request, request)) return free(request), 0;
  pthread_detach(helper);

  void *held = holds_gil ? PyEval_SaveThread() : NULL;
  int64_t deadline = now_ns() + PATIENCE_NS;
  while (!__atomic_load_n(&request->has_one_left, __ATOMIC_ACQUIRE) && now_ns() < deadline) usleep(50);
  uint64_t site = 0;
  if (__atomic_exchange_n(&request->has_one_left, 1, __ATOMIC_ACQ_REL)) site = request->site, free(request);
  if (held) PyEval_RestoreThread(held);
  return site;
}

/* The site of the Python line that this thread stands on, or 0. */
static uint64_t python_site(void) {
  uint64_t key = stack_key();
  if (!key) return 0;
  pthread_mutex_lock(&stacks_lock);
  struct KnownStack known = *slot_of(key);
  int is_full = known_count >= MOST_STACKS;
  pthread_mutex_unlock(&stacks_lock);
  if (known.key || is_full) return known.site;

  uint64_t site = ask_for_site();
  pthread_mutex_lock(&stacks_lock);
  if (known_count < MOST_STACKS) *slot_of(key) = (struct KnownStack){key, site}, known_count++;
  pthread_mutex_unlock(&stacks_lock);
  return site;
}
