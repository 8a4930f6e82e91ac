#include "rendezvous/callback_exchange.hpp"

#include <array>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>

#include "base/text.hpp"
#include "closeranks/errors.hpp"

namespace closeranks::internal {

/// One rank's bytes in one round. The layout stays the same in every release, so that ranks of
/// different versions pass equal lengths and get as far as comparing their versions.
struct CallbackExchange::Block {
  static constexpr std::uint32_t kMagic = 0x6b6e7263;

  std::uint32_t magic;  ///< Plus the rounds that are left, so that a stale result is refused.
  std::int32_t rank;
  std::int32_t size;
  std::uint16_t failed;  ///< Then the payload is the cause.
  std::uint16_t length;
  std::array<char, 2032> payload;
};

std::vector<std::string> CallbackExchange::all_gather(const std::string& mine,
                                                      const Waiter& /*waiter*/) {
  return run_round(mine);
}

void CallbackExchange::skip_round() { run_round(""); }

void CallbackExchange::report_failure(const std::string& cause) {
  if (rounds_left_ > 0) call(cause, true);
}

// This ends the exchange, unless run_round() finds the result good.
std::vector<CallbackExchange::Block> CallbackExchange::call(const std::string& payload,
                                                            bool failed) {
  std::vector<Block> blocks(size_);
  Block mine{Block::kMagic + std::exchange(rounds_left_, 0), rank_, size_, failed};
  mine.length = static_cast<std::uint16_t>(payload.copy(mine.payload.data(), mine.payload.size()));
  const Block sent = mine;  // The callback may be in C, and ignore const.
  callback_(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(blocks)));
  if (std::memcmp(&blocks[rank_], &sent, sizeof sent) != 0) blocks[rank_].magic = 0;
  return blocks;
}

std::vector<std::string> CallbackExchange::run_round(const std::string& payload) {
  std::vector<std::string> payloads;
  payloads.reserve(size_);
  const int rounds = rounds_left_;
  const std::vector<Block> blocks = call(payload, false);
  for (int rank = 0; rank < size_; ++rank) {
    const Block& block = blocks[rank];
    if (block.magic != Block::kMagic + rounds || block.length > block.payload.size() ||
        block.rank != rank) {
      throw Error(concat("init: entry ", rank, " from all_gather is not what rank ", rank,
                         " passed; all_gather must give every rank's bytes, in the order of the "
                         "ranks given to init, and no two may give the same"));
    }
    if (block.size != size_) {
      throw Error(concat("init: rank ", rank, " expects ", block.size, " ranks, not ", size_),
                  {rank});
    }
    if (block.failed != 0) {
      throw Error(concat("rank ", rank, " ", std::string(block.payload.data(), block.length)),
                  {rank});
    }
  }
  rounds_left_ = rounds - 1;
  for (const Block& block : blocks) payloads.emplace_back(block.payload.data(), block.length);
  return payloads;
}

}  // namespace closeranks::internal
