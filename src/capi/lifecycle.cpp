// The C functions that make, describe and end communicators.
#include <memory>

#include "capi/arguments.hpp"
#include "capi/c_call.hpp"
#include "capi/status.hpp"
#include "closeranks/errors.hpp"

using namespace closeranks;
using namespace closeranks::internal;

namespace {

/// Gives the caller the communicator that make() returns, or NULL for none.
template <class Make>
void hand_out(closeranks_comm*& result, Make&& make) {
  // Allocated first, because the other ranks count on a communicator that has been made.
  auto handle = std::make_unique<closeranks_comm>();
  std::optional<Communicator> made = make();
  if (made) handle->communicator = std::move(*made);
  result = made ? handle.release() : nullptr;
}

Options to_options(const closeranks_options& given) {
  if (given.elastic < CLOSERANKS_ELASTIC_DEFAULT || given.elastic > CLOSERANKS_ELASTIC_OFF) {
    throw std::invalid_argument(
        concat("elastic is ", given.elastic, "; choose CLOSERANKS_ELASTIC_DEFAULT, _ON or _OFF"));
  }
  Options options;
  options.timeout = timeout_unless_zero(given.timeout).value_or(options.timeout);
  if (given.elastic != CLOSERANKS_ELASTIC_DEFAULT) {
    options.elastic = given.elastic == CLOSERANKS_ELASTIC_ON;
  }
  return options;
}

}  // namespace

const char* closeranks_version() { return CLOSERANKS_VERSION; }

closeranks_status closeranks_init(const closeranks_options* options, closeranks_comm** comm) {
  return status_of([&] {
    hand_out(required(comm, "comm"), [&] { return init(to_options(read_stamped(options))); });
  });
}

closeranks_status closeranks_init_rank(int rank, int size, closeranks_all_gather_fn all_gather,
                                       void* context, const closeranks_options* options,
                                       closeranks_comm** comm) {
  const auto adapter = [&](std::span<const std::byte> mine, std::span<std::byte> all) {
    const int status = all_gather(mine.data(), all.data(), mine.size(), context);
    if (status != 0) throw Error(concat("init: all_gather failed, and returned ", status));
  };
  return status_of([&] {
    required(all_gather, "all_gather");
    hand_out(required(comm, "comm"),
             [&] { return init(rank, size, adapter, to_options(read_stamped(options))); });
  });
}

closeranks_status closeranks_close(closeranks_comm* comm) {
  const std::unique_ptr<closeranks_comm> owned(comm);
  return status_of([&] {
    if (owned) owned->communicator.close();
  });
}

int closeranks_rank(const closeranks_comm* comm) {
  return comm == nullptr ? -1 : comm->communicator.rank();
}

int closeranks_size(const closeranks_comm* comm) {
  return comm == nullptr ? -1 : comm->communicator.size();
}

const int* closeranks_members(const closeranks_comm* comm) {
  return comm == nullptr ? nullptr : comm->communicator.members().data();
}

closeranks_status closeranks_get_timeout(closeranks_comm* comm, double* timeout) {
  return status_of([&] { required(timeout, "timeout") = communicator_of(comm).timeout().count(); });
}

closeranks_status closeranks_set_timeout(closeranks_comm* comm, double timeout) {
  return status_of([&] {
    communicator_of(comm).set_timeout(timeout_unless_zero(timeout).value_or(Options().timeout));
  });
}

closeranks_status closeranks_async_error(closeranks_comm* comm) {
  return status_of([&] {
    if (const auto error = communicator_of(comm).async_error()) std::rethrow_exception(error);
  });
}

closeranks_status closeranks_abort(closeranks_comm* comm) {
  return status_of([&] { communicator_of(comm).abort(); });
}

closeranks_status closeranks_split(closeranks_comm* comm, int64_t color, int64_t key,
                                   closeranks_comm** part) {
  return status_of([&] {
    Communicator& whole = communicator_of(comm);
    CCall::require_result(whole, Collective::split, part, "part");
    const auto chosen = color == CLOSERANKS_NO_COLOR ? std::nullopt : std::optional(color);
    hand_out(*part, [&] { return whole.split(chosen, key); });
  });
}

closeranks_status closeranks_shrink(closeranks_comm* comm, const int* exclude, size_t exclude_count,
                                    closeranks_comm** survivors) {
  return status_of([&] {
    if (exclude_count != 0) required(exclude, "exclude");
    const std::vector<int> ids(exclude, exclude + exclude_count);
    hand_out(required(survivors, "survivors"), [&] { return communicator_of(comm).shrink(ids); });
  });
}

closeranks_status closeranks_grow(closeranks_comm* comm, int count, closeranks_comm** grown) {
  return status_of([&] {
    Communicator& old = communicator_of(comm);
    CCall::require_result(old, Collective::grow, grown, "grown");
    hand_out(*grown, [&] { return old.grow(count); });
  });
}
