#pragma once

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace closeranks {

#pragma GCC visibility push(default)

/// Base of the errors that arise between ranks. A bad argument is a std::invalid_argument.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, std::vector<int> members = {})
      : std::runtime_error(message), members_(std::move(members)) {}

  /// Ids of the members at fault, as in Communicator::members(). Empty if nobody is.
  const std::vector<int>& members() const { return members_; }

 private:
  std::vector<int> members_;
};

/// Members died, fell silent or closed the communicator, while the call needed them.
class RankFailure : public Error {
 public:
  using Error::Error;
};

/// Members did not arrive in time.
class Timeout : public Error {
 public:
  using Error::Error;
};

/// Ranks passed arguments that disagree. No buffer has changed and the communicator still works.
class Mismatch : public Error {
 public:
  using Error::Error;
};

/// This rank is a member no more: the others went on without it, or it is cut off from a quorum.
class Evicted : public Error {
 public:
  using Error::Error;
};

/// An array's dtype does not suit the call.
class TypeError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

#pragma GCC visibility pop

}  // namespace closeranks
