#pragma once

namespace ggml_closeranks {

/// Sets CLOSERANKS_INTERFACE to the address at which this server has just met the others, unless
/// the user has set the variable. llama.cpp does not pass that address, and a host's other networks
/// may be slow or untrusted.
void keep_to_the_servers_network();

}  // namespace ggml_closeranks
