#include "capi/status.hpp"

#include <exception>
#include <new>

#include "closeranks/errors.hpp"

namespace closeranks::internal {
namespace {

/// Points into the exception and copies nothing, so that it works when memory has run out.
struct LastError {
  std::exception_ptr owner;
  const char* message = "";
  const std::vector<int>* members = nullptr;
};

thread_local LastError last_error;

template <class Kind>
bool is_a(const std::exception& error) {
  return dynamic_cast<const Kind*>(&error) != nullptr;
}

closeranks_status code_of(const std::exception& error) {
  if (is_a<std::invalid_argument>(error)) return CLOSERANKS_INVALID_ARGUMENT;
  if (is_a<Mismatch>(error)) return CLOSERANKS_MISMATCH;
  if (is_a<Timeout>(error)) return CLOSERANKS_TIMEOUT;
  if (is_a<RankFailure>(error)) return CLOSERANKS_RANK_FAILURE;
  if (is_a<Evicted>(error)) return CLOSERANKS_EVICTED;
  return is_a<std::bad_alloc>(error) ? CLOSERANKS_OUT_OF_MEMORY : CLOSERANKS_ERROR;
}

}  // namespace

closeranks_status record_current_error() noexcept {
  last_error = {std::current_exception(), "an unknown error"};
  try {
    throw;
  } catch (const std::exception& error) {
    last_error.message = error.what();
    if (const auto* ours = dynamic_cast<const Error*>(&error))
      last_error.members = &ours->members();
    return code_of(error);
  } catch (...) {
    return CLOSERANKS_ERROR;
  }
}

}  // namespace closeranks::internal

const char* closeranks_error_message() { return closeranks::internal::last_error.message; }

const int* closeranks_error_members(size_t* count) {
  const std::vector<int>* members = closeranks::internal::last_error.members;
  if (count != nullptr) *count = members == nullptr ? 0 : members->size();
  return members == nullptr ? nullptr : members->data();
}
