#pragma once

namespace closeranks::internal {

/// What torchrun and `closeranks run` set, and a shell or a pod does not.
inline constexpr const char* kRunIdVariable = "TORCHELASTIC_RUN_ID";

/// For a process that is about to form a world of one because of `variable`, or of none if that is
/// null. Throws std::invalid_argument if another launcher's variable shows that it has peers,
/// unless that launcher is the outer one.
void require_no_peers(const char* variable);

}  // namespace closeranks::internal
