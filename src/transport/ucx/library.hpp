#pragma once

#include <ucp/api/ucp.h>

namespace closeranks::internal::ucx {

// clang-format off
#define CLOSERANKS_UCP_FUNCTIONS(EACH)                                                    \
  EACH(am_recv_data_nbx) EACH(am_send_nbx) EACH(cleanup) EACH(config_modify)              \
  EACH(config_read) EACH(config_release) EACH(context_print_info)                         \
  EACH(ep_close_nbx) EACH(ep_create) EACH(get_version) EACH(init_version) EACH(mem_map)   \
  EACH(mem_unmap) EACH(request_free) EACH(worker_arm) EACH(worker_create)                 \
  EACH(worker_destroy) EACH(worker_get_efd) EACH(worker_progress) EACH(worker_query)      \
  EACH(worker_release_address) EACH(worker_set_am_recv_handler)
// clang-format on

/// UCX's functions, without their prefix.
struct Library {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define CLOSERANKS_DECLARE(name) decltype(&ucp_##name) name;
  CLOSERANKS_UCP_FUNCTIONS(CLOSERANKS_DECLARE)
#undef CLOSERANKS_DECLARE
  decltype(&ucs_status_string) status_string;

  /// Throws closeranks::Error unless the status is UCS_OK.
  void check(ucs_status_t status, const char* action) const;
};

/// Loads UCX on first use, or throws closeranks::Error.
const Library& ucp();

}  // namespace closeranks::internal::ucx
