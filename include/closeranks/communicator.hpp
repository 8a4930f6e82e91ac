#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "closeranks/array.hpp"
#include "closeranks/types.hpp"

namespace closeranks {

namespace internal {
class CCall;
class CommunicatorImpl;
struct Request;
}  // namespace internal

#pragma GCC visibility push(default)

using Seconds = std::chrono::duration<double>;

/// A blocking call returns when it has ended. An asynchronous one returns at once and goes on in
/// the background; its arrays must stay alive and untouched until its Work is done.
enum class Mode : std::uint8_t { blocking, async };

inline constexpr int any_source = -1;

/// A call that has started. Dropping the handle neither waits for the call nor cancels it.
class Work {
 public:
  Work() = default;

  /// Blocks until the call has ended, and throws its error if it failed.
  void wait() const;
  /// The same, but returns false if the call is still going after `timeout`. That breaks nothing.
  bool wait(Seconds timeout) const;
  /// Whether the call has ended, well or badly.
  bool done() const;
  /// The rank whose message a finished recv took; otherwise any_source.
  int source() const;

 private:
  friend class internal::CommunicatorImpl;

  std::shared_ptr<internal::CommunicatorImpl> impl_;
  std::shared_ptr<internal::Request> request_;
  int source_ = any_source;
};

/// What one rank has done on one communicator.
struct Stats {
  /// Collectives, sends and receives that it has begun.
  std::uint64_t calls = 0;
  /// Of their inputs, or of the output where it has no input.
  std::uint64_t bytes = 0;
  /// The time that its threads have waited for other ranks, less each wait's first microseconds.
  Seconds waited{0};
};

/// A group of ranks. All of them make the same collective calls in the same order; send and recv
/// are independent of that order. Any thread may call. An input and an output may share memory.
///
/// After RankFailure or Timeout the outputs of the failed call hold no defined values, and every
/// later call throws until shrink(). After Mismatch or std::invalid_argument nothing has changed.
/// On an elastic communicator a collective fails on all survivors or on none, and if it fails, an
/// input that it was to overwrite is as it was.
class Communicator {
 public:
  explicit Communicator(std::shared_ptr<internal::CommunicatorImpl> impl);
  Communicator(Communicator&& other) noexcept;
  Communicator& operator=(Communicator&& other) noexcept;
  ~Communicator();

  int rank() const;
  int size() const;
  /// Each rank's id for life, which is its rank at launch, or a new number for a newcomer.
  const std::vector<int>& members() const;
  /// How many times the membership has changed.
  std::uint64_t epoch() const;
  bool elastic() const;

  /// This rank's index among the ranks of this communicator on its host, and their number.
  int local_rank() const;
  int local_size() const;
  /// Its host's index, counting in the order of the hosts' lowest ranks, and the number of hosts.
  int node() const;
  int nodes() const;

  /// Since this communicator was made. It works on a broken or closed one too.
  Stats stats() const;

  /// How long a call may wait without progress. Setting it affects this rank only.
  Seconds timeout() const;
  void set_timeout(Seconds timeout);
  /// The error that has broken the communicator, or null, as ncclCommGetAsyncError. It does not
  /// wait. A dead rank shows here once a call, on any rank, has needed it.
  std::exception_ptr async_error() const;

  /// With a `wire` format, floats travel in 8 bits. The result is then approximate, but the same on
  /// all ranks.
  Work all_reduce(const Array& input, const Array& output, Reduction reduction = {},
                  Mode mode = Mode::blocking, Wire wire = Wire::none);
  /// Only the root's `output` is used.
  Work reduce(const Array& input, const Array& output, int root, Reduction reduction = {},
              Mode mode = Mode::blocking);
  /// Only the root's `input` is used.
  Work broadcast(const Array& input, const Array& output, int root, Mode mode = Mode::blocking,
                 Wire wire = Wire::none);
  Work all_gather(const Array& input, const Pieces& output, Mode mode = Mode::blocking,
                  Wire wire = Wire::none);
  /// Only the root's `output` is used.
  Work gather(const Array& input, const Pieces& output, int root, Mode mode = Mode::blocking);
  /// Only the root's `input` is used.
  Work scatter(const Pieces& input, const Array& output, int root, Mode mode = Mode::blocking);
  Work reduce_scatter(const Pieces& input, const Array& output, Reduction reduction = {},
                      Mode mode = Mode::blocking, Wire wire = Wire::none);
  Work all_to_all(const Pieces& input, const Pieces& output, Mode mode = Mode::blocking,
                  Wire wire = Wire::none);
  /// `timeout` replaces the communicator's for this call.
  Work barrier(std::optional<Seconds> timeout = {}, Mode mode = Mode::blocking);
  /// A collective: whether `flag` is true on all ranks.
  bool agree(bool flag);

  /// Ascend's elastic table for the current members, less those whose ids are in `exclude`.
  std::vector<std::int32_t> elastic_info(int num_experts = 0, int shared_expert_ranks = 0,
                                         const std::vector<int>& exclude = {}) const;
  /// A barrier of the ranks in the table. It is independent of all other calls, and works on a
  /// broken communicator too. A failure breaks only that table. The first call with a table always
  /// blocks.
  Work elastic_barrier(std::span<const std::int32_t> elastic_info,
                       std::optional<Seconds> timeout = {}, Mode mode = Mode::blocking);

  /// Messages with the same source and tag arrive in order. A send may wait for its recv.
  Work send(const Array& input, int destination, std::int64_t tag = 0, Mode mode = Mode::blocking);
  /// `output` must have the dtype and count of the message.
  Work recv(const Array& output, int source = any_source, std::int64_t tag = 0,
            Mode mode = Mode::blocking);

  /// A collective. Ranks with the same color form a communicator, ordered by key and then by
  /// rank. A rank without a color joins none.
  std::optional<Communicator> split(std::optional<std::int64_t> color, std::int64_t key = 0);

  /// Breaks this communicator if it is not broken, waits until all survivors have called too, and
  /// closes it. Returns theirs, in their old order, without any id that one of them excludes.
  Communicator shrink(const std::vector<int>& exclude = {});
  /// A collective, on an elastic communicator of a whole job. Admits the newcomers that are
  /// waiting, once there are at least `count`, and closes this communicator. Returns nothing, and
  /// changes nothing, if there are none.
  std::optional<Communicator> grow(int count = 0, std::optional<Seconds> timeout = {});
  /// Breaks, on all ranks, every communicator that descends from the same init() as this one. It is
  /// not a collective.
  void interrupt();
  /// Breaks this communicator on all ranks, and ends this rank's pending calls with an error: none
  /// touches its arrays afterwards. It is not a collective, and shrink() and close() still work.
  void abort();

  /// Finishes this rank's pending collectives and sends, cancels its pending receives, and
  /// leaves. It is not a collective. The destructor does the same.
  void close();

 private:
  friend class Experts;
  friend class Mesh;
  friend class internal::CCall;

  internal::CommunicatorImpl& impl() const;

  std::shared_ptr<internal::CommunicatorImpl> impl_;
};

struct Options {
  /// How long a call, or joining, may wait without progress.
  Seconds timeout{600};
  /// By default, as CLOSERANKS_ELASTIC says.
  std::optional<bool> elastic{};
};

/// Joins all ranks of the job that the environment describes. Without one, the job is this process.
/// With CLOSERANKS_JOIN it waits instead until the running job admits it in grow().
Communicator init(const Options& options = {});

/// A host program's all-gather, as MPI_Allgather: fills `all` with every rank's `mine`, in rank
/// order. `mine` has the same length on all ranks. To fail, it throws.
using AllGather = std::function<void(std::span<const std::byte> mine, std::span<std::byte> all)>;

/// Joins `size` processes with no launcher, store or variable. Calls `all_gather` on this thread,
/// at most twice, and passes on what it throws. The timeout cannot end a callback that blocks.
Communicator init(int rank, int size, const AllGather& all_gather, const Options& options = {});

#pragma GCC visibility pop

}  // namespace closeranks
