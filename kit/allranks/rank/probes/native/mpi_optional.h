/* Which functions the MPI library has. MPI_VERSION does not say: Intel MPI added those of MPI 4 one by one under 3.1.
 * We must define no others, since mpi4py calls a large-count form, such as MPI_Send_c, wherever it finds one. */
#pragma once
#include "mpi_functions.h" /* written for each build; it defines HAS_Send_c as 1, and so on */

/* With the headers of an older MPI, a call would otherwise compile and pass its arguments wrongly. */
#pragma GCC diagnostic error "-Wimplicit-function-declaration"

/* `IF_HAS(Send_c)(...)` is `#if HAS_Send_c` for use inside a macro. A 1 adds a comma, which shifts the choice. */
#define IF_HAS(NAME) IF_SET(HAS_##NAME)
#define IF_SET(VALUE) IF_ONE(VALUE)
#define IF_ONE(VALUE) CHOOSE(COMMA_IF_##VALUE INCLUDED, OMITTED, )
#define COMMA_IF_1 ,
#define CHOOSE(...) SECOND(__VA_ARGS__)
#define SECOND(A, B, ...) B
#define INCLUDED(...) __VA_ARGS__
#define OMITTED(...)
