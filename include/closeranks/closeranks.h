// The C API. Each call is the C++ one of the same name, on adjacent elements.
#ifndef CLOSERANKS_CLOSERANKS_H
#define CLOSERANKS_CLOSERANKS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)
// NOLINTBEGIN(modernize-use-using, readability-identifier-naming)

/// A group of ranks. All of them make the same collective calls in the same order.
typedef struct closeranks_comm closeranks_comm;
/// An asynchronous call.
typedef struct closeranks_work closeranks_work;

/// Later versions may add codes. After the first three the communicator still works.
typedef int closeranks_status;
enum {
  CLOSERANKS_OK = 0,
  CLOSERANKS_INVALID_ARGUMENT = 1,  ///< Or a bad setting. In a collective, peers get a mismatch.
  CLOSERANKS_MISMATCH = 2,          ///< The ranks' arguments disagree.
  CLOSERANKS_TIMEOUT = 3,           ///< Members did not arrive in time.
  CLOSERANKS_RANK_FAILURE = 4,      ///< Members died, fell silent or closed the communicator.
  CLOSERANKS_EVICTED = 5,           ///< The others went on without this rank.
  CLOSERANKS_OUT_OF_MEMORY = 6,
  CLOSERANKS_ERROR = 7,  ///< Anything else.
};

typedef int closeranks_dtype;
enum {
  CLOSERANKS_BOOL = 0,
  CLOSERANKS_INT8 = 1,
  CLOSERANKS_INT16 = 2,
  CLOSERANKS_INT32 = 3,
  CLOSERANKS_INT64 = 4,
  CLOSERANKS_UINT8 = 5,
  CLOSERANKS_UINT16 = 6,
  CLOSERANKS_UINT32 = 7,
  CLOSERANKS_UINT64 = 8,
  CLOSERANKS_FLOAT8_E4M3FN = 9,
  CLOSERANKS_FLOAT8_E4M3FNUZ = 10,
  CLOSERANKS_FLOAT8_E5M2 = 11,
  CLOSERANKS_FLOAT8_E5M2FNUZ = 12,
  CLOSERANKS_FLOAT16 = 13,
  CLOSERANKS_BFLOAT16 = 14,
  CLOSERANKS_FLOAT32 = 15,
  CLOSERANKS_FLOAT64 = 16,
  CLOSERANKS_COMPLEX64 = 17,
  CLOSERANKS_COMPLEX128 = 18,
};

typedef int closeranks_op;
enum {
  CLOSERANKS_SUM = 0,
  CLOSERANKS_AVG = 1,
  CLOSERANKS_PROD = 2,
  CLOSERANKS_MIN = 3,
  CLOSERANKS_MAX = 4,
  CLOSERANKS_BIT_AND = 5,
  CLOSERANKS_BIT_OR = 6,
  CLOSERANKS_BIT_XOR = 7,
  CLOSERANKS_PREMUL_SUM = 8,  ///< Needs the options' `factor`.
};

/// The 8-bit formats in which floats can travel.
typedef int closeranks_wire;
enum {
  CLOSERANKS_WIRE_NONE = 0,
  CLOSERANKS_WIRE_E4M3 = 1,
  CLOSERANKS_WIRE_E5M2 = 2,
  CLOSERANKS_WIRE_HIF8 = 3,
  CLOSERANKS_WIRE_INT8 = 4,
};

enum { CLOSERANKS_ELASTIC_DEFAULT = 0, CLOSERANKS_ELASTIC_ON = 1, CLOSERANKS_ELASTIC_OFF = 2 };
enum { CLOSERANKS_ANY_SOURCE = -1 };
enum { CLOSERANKS_NO_COLOR = -1 };

// Options may be NULL. Otherwise set `size` to the struct's sizeof, and zero what you do not use.
// Later versions add fields at the end.

typedef struct closeranks_options {
  size_t size;
  int elastic;     ///< By default, as the variable CLOSERANKS_ELASTIC says.
  double timeout;  ///< Seconds that a call, or joining, may wait without progress. 0 means 600.
} closeranks_options;

typedef struct closeranks_call_options {
  size_t size;
  closeranks_wire wire;  ///< Not for reduce, gather and scatter.
  double factor;         ///< By which CLOSERANKS_PREMUL_SUM multiplies this rank's input.
  /// For a side that has a piece for each rank: their numbers of elements, in place of `count`.
  const int64_t* input_splits;
  const int64_t* output_splits;
} closeranks_call_options;

/// The library's, such as "0.1.0".
const char* closeranks_version(void);

/// These describe the calling thread's last failed call, and are valid until its next one.
const char* closeranks_error_message(void);
/// The ids of the members at fault, as in closeranks_members(). `*count` is 0 if nobody is.
const int* closeranks_error_members(size_t* count);

// A call that makes a handle sets it only if it succeeds.

/// Joins all ranks of the job that the environment describes. Without one, the job is this process.
closeranks_status closeranks_init(const closeranks_options* options, closeranks_comm** comm);
/// A host program's all-gather, as MPI_Allgather: fills `all` with the `length` bytes of every
/// rank's `mine`, in rank order. `length` is the same on all ranks. Returns 0 if it succeeds.
typedef int (*closeranks_all_gather_fn)(const void* mine, void* all, size_t length, void* context);
/// Joins `size` processes with no launcher, store or variable. Calls `all_gather` with `context` on
/// this thread, at most twice. The timeout cannot end a callback that blocks.
closeranks_status closeranks_init_rank(int rank, int size, closeranks_all_gather_fn all_gather,
                                       void* context, const closeranks_options* options,
                                       closeranks_comm** comm);
/// Finishes this rank's pending collectives and sends, leaves, and frees the handle, even if it
/// fails. It is not a collective. No other thread may be using `comm`, which may be NULL.
closeranks_status closeranks_close(closeranks_comm* comm);

/// -1 for NULL.
int closeranks_rank(const closeranks_comm* comm);
int closeranks_size(const closeranks_comm* comm);
/// Each rank's id for life. The array lasts as long as the handle.
const int* closeranks_members(const closeranks_comm* comm);

/// The seconds that a call may wait without progress.
closeranks_status closeranks_get_timeout(closeranks_comm* comm, double* timeout);
/// Affects this rank only. As in the options, 0 means 600.
closeranks_status closeranks_set_timeout(closeranks_comm* comm, double timeout);
/// Returns the error that has broken the communicator, as a failed call would, or CLOSERANKS_OK. It
/// does not wait. A dead rank shows here once a call, on any rank, has needed it.
closeranks_status closeranks_async_error(closeranks_comm* comm);
/// Breaks the communicator on all ranks, and ends this rank's pending calls with an error: none
/// touches its buffers afterwards. It is not a collective. Unlike ncclCommAbort, it frees nothing.
closeranks_status closeranks_abort(closeranks_comm* comm);

/// A collective. Ranks with the same color form a communicator, ordered by key and then by rank.
/// With CLOSERANKS_NO_COLOR, `*part` becomes NULL.
closeranks_status closeranks_split(closeranks_comm* comm, int64_t color, int64_t key,
                                   closeranks_comm** part);
/// Waits until all survivors have called too, and makes their communicator, without any id that one
/// of them excludes. `comm` is then good only for closeranks_close().
closeranks_status closeranks_shrink(closeranks_comm* comm, const int* exclude, size_t exclude_count,
                                    closeranks_comm** survivors);
/// A collective, on an elastic communicator of a whole job. Admits the waiting newcomers, once
/// there are at least `count`. If there are none, `*grown` becomes NULL; otherwise it replaces
/// `comm`.
closeranks_status closeranks_grow(closeranks_comm* comm, int count, closeranks_comm** grown);

// With a NULL `work` a call blocks. Otherwise it returns at once, and its buffers must stay alive
// and untouched until the work is done. An input and an output may share memory. `count` is in
// elements, and for a side with a piece for each rank it is that of one piece. A buffer that only
// the root uses may be NULL elsewhere.

closeranks_status closeranks_all_reduce(closeranks_comm* comm, const void* input, void* output,
                                        size_t count, closeranks_dtype dtype, closeranks_op op,
                                        const closeranks_call_options* options,
                                        closeranks_work** work);
closeranks_status closeranks_reduce(closeranks_comm* comm, const void* input, void* output,
                                    size_t count, closeranks_dtype dtype, closeranks_op op,
                                    int root, const closeranks_call_options* options,
                                    closeranks_work** work);
closeranks_status closeranks_broadcast(closeranks_comm* comm, const void* input, void* output,
                                       size_t count, closeranks_dtype dtype, int root,
                                       const closeranks_call_options* options,
                                       closeranks_work** work);
closeranks_status closeranks_all_gather(closeranks_comm* comm, const void* input, void* output,
                                        size_t count, closeranks_dtype dtype,
                                        const closeranks_call_options* options,
                                        closeranks_work** work);
closeranks_status closeranks_gather(closeranks_comm* comm, const void* input, void* output,
                                    size_t count, closeranks_dtype dtype, int root,
                                    const closeranks_call_options* options, closeranks_work** work);
closeranks_status closeranks_scatter(closeranks_comm* comm, const void* input, void* output,
                                     size_t count, closeranks_dtype dtype, int root,
                                     const closeranks_call_options* options,
                                     closeranks_work** work);
closeranks_status closeranks_reduce_scatter(closeranks_comm* comm, const void* input, void* output,
                                            size_t count, closeranks_dtype dtype, closeranks_op op,
                                            const closeranks_call_options* options,
                                            closeranks_work** work);
closeranks_status closeranks_all_to_all(closeranks_comm* comm, const void* input, void* output,
                                        size_t count, closeranks_dtype dtype,
                                        const closeranks_call_options* options,
                                        closeranks_work** work);
/// A `timeout` other than 0 replaces the communicator's for this call.
closeranks_status closeranks_barrier(closeranks_comm* comm, double timeout, closeranks_work** work);
/// A collective: whether `flag` is true on all ranks.
closeranks_status closeranks_agree(closeranks_comm* comm, bool flag, bool* all);

/// Messages with the same source and tag arrive in order. A send may wait for its recv.
closeranks_status closeranks_send(closeranks_comm* comm, const void* input, size_t count,
                                  closeranks_dtype dtype, int destination, int64_t tag,
                                  closeranks_work** work);
/// `count` and `dtype` must be the message's. A blocking call sets `*sender`, unless that is NULL.
closeranks_status closeranks_recv(closeranks_comm* comm, void* output, size_t count,
                                  closeranks_dtype dtype, int source, int64_t tag, int* sender,
                                  closeranks_work** work);

/// Blocks until the call has ended, and returns its status.
closeranks_status closeranks_work_wait(closeranks_work* work);
/// The same for at most `timeout` seconds, or not at all for 0. If the call is still going, it
/// returns CLOSERANKS_OK with `*done` false, and breaks nothing.
closeranks_status closeranks_work_test(closeranks_work* work, double timeout, bool* done);
/// The rank whose message a finished recv took; otherwise CLOSERANKS_ANY_SOURCE.
int closeranks_work_sender(const closeranks_work* work);
/// Neither waits for the call nor cancels it. `work` may be NULL.
void closeranks_work_free(closeranks_work* work);

// NOLINTEND(modernize-use-using, readability-identifier-naming)
#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
