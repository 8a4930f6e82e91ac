#pragma once

#include <cstddef>
#include <memory>

namespace closeranks::internal {

/// Memory for a batch's rows. The process keeps a few freed blocks, since touching fresh pages
/// takes several times as long as the dispatch that fills them.
std::shared_ptr<std::byte> allocate_rows(std::size_t bytes);

}  // namespace closeranks::internal
