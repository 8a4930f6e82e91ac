#pragma once

#include <cstddef>
#include <memory>

namespace closeranks::internal {

/// Memory for the rows of a dispatch. The process keeps up to four freed blocks and 256 MiB, since
/// touching fresh pages takes several times as long as the dispatch that fills them.
std::shared_ptr<std::byte> allocate_rows(std::size_t bytes);

/// Frees the blocks that are kept. Those that are in use now will not be kept either.
void release_spare_rows();

}  // namespace closeranks::internal
