/* MPI-IO. Independent reads and writes wait for no other rank, and are left alone. */
#pragma once
#include "mpi_objects.h"
#include "mpi_requests.h"

OPENS(File_open, , (MPI_Comm comm, const char *name, int mode, MPI_Info info, MPI_File *made),
      live(comm), name, mode, info, made)
CLOSES(File_close, MPI_File)

#define SETTING(NAME, PARAMETERS, ...) USES(File_##NAME, , #NAME, PARAMETERS, __VA_ARGS__)

SETTING(sync, (MPI_File object), object)
SETTING(set_size, (MPI_File object, MPI_Offset size), object, size)
SETTING(preallocate, (MPI_File object, MPI_Offset size), object, size)
SETTING(set_info, (MPI_File object, MPI_Info info), object, info)
SETTING(set_atomicity, (MPI_File object, int flag), object, flag)
SETTING(seek_shared, (MPI_File object, MPI_Offset offset, int whence), object, offset, whence)
SETTING(set_view, (MPI_File object, MPI_Offset at, MPI_Datatype element, MPI_Datatype layout, const char *form, MPI_Info info),
        object, at, element, layout, form, info)
WAITS_ON(File_get_position_shared, , (MPI_File object, MPI_Offset *offset), object, offset)

/* Ranks may start these in another order than the collectives of the communicator, or of other files. */
#define STARTS(NAME, S, FAMILY, PARAMETERS, ...)                                          \
  int MPI_##NAME##S PARAMETERS {                                                          \
    Handle file = look_up((uintptr_t)object, KEEP);                                       \
    uint64_t serial;                                                                      \
    int code = enter(file.sequence, on_object(file, #NAME, FAMILY, NONBLOCKING), &serial); \
    return track(serial, code ? code : HIDDEN(PMPI_##NAME##S(__VA_ARGS__)), request);     \
  }

/* Libraries pair `write_all` on an idle rank with `write_at_all` on the others, so the two are one family. */
#define WITH_AND_WITHOUT_OFFSET(FORM, BEFORE, AFTER, S, PARAMETERS, ...)                                             \
  FORM(File_##BEFORE##_##AFTER, S, #BEFORE #AFTER, (MPI_File object, UNWRAP PARAMETERS), object, __VA_ARGS__)        \
  FORM(File_##BEFORE##_at_##AFTER, S, #BEFORE #AFTER, (MPI_File object, MPI_Offset at, UNWRAP PARAMETERS), object, at, \
       __VA_ARGS__)

/* VERB is read or write, and DATA the type of its buffer. */
#define ACCESS(DATA, N) DATA data, N n, MPI_Datatype type
#define TRANSFERS(VERB, DATA, S, N)                                                                                  \
  WITH_AND_WITHOUT_OFFSET(USES, VERB, all, S, (ACCESS(DATA, N), MPI_Status *status), data, n, type, status)          \
  WITH_AND_WITHOUT_OFFSET(USES, VERB, all_begin, S, (ACCESS(DATA, N)), data, n, type)                                \
  WITH_AND_WITHOUT_OFFSET(STARTS, i##VERB, all, S, (ACCESS(DATA, N), MPI_Request *request), data, n, type, request)  \
  USES(File_##VERB##_ordered, S, #VERB "ordered", (MPI_File object, ACCESS(DATA, N), MPI_Status *status),            \
       object, data, n, type, status)                                                                                \
  USES(File_##VERB##_ordered_begin, S, #VERB "ordered_begin", (MPI_File object, ACCESS(DATA, N)), object, data, n, type) \
  WAITS_ON(File_##VERB##_shared, S, (MPI_File object, ACCESS(DATA, N), MPI_Status *status), object, data, n, type, status) \
  WAITS_ON(File_i##VERB##_shared, S, (MPI_File object, ACCESS(DATA, N), MPI_Request *request), object, data, n, type, request)

/* The end of a split collective is never refused: its beginning was agreed on, and the file is busy until it. */
#define ENDING(NAME, DATA) WAITS_ON(File_##NAME##_end, , (MPI_File object, DATA data, MPI_Status *status), object, data, status)
#define ENDINGS(VERB, DATA) ENDING(VERB##_all, DATA) ENDING(VERB##_at_all, DATA) ENDING(VERB##_ordered, DATA)

TRANSFERS(read, void *, , int)
TRANSFERS(write, const void *, , int)
ENDINGS(read, void *)
ENDINGS(write, const void *)
#if HAS_File_write_all_c
TRANSFERS(read, void *, _c, MPI_Count)
TRANSFERS(write, const void *, _c, MPI_Count)
#endif
