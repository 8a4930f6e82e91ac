#include "transport/net/tls_stream.hpp"

#include <algorithm>
#include <array>

namespace closeranks::internal {
namespace {

constexpr std::size_t kRecordBytes = 16 << 10;
// Of one write or read on the inner stream. Only so much is ever buffered.
constexpr std::size_t kRecordsAtOnce = 4;
// The limit for one key with AES-GCM is 2^24.5 records (RFC 8446, section 5.5).
constexpr std::uint64_t kMostRecords = 1 << 24;

class TlsStream final : public Stream {
 public:
  TlsStream(std::unique_ptr<Stream> inner, TlsSession::Role role, const Digest& key)
      : inner_(std::move(inner)), session_(role, key) {
    session_.take_output(output_);
  }

  std::size_t write(std::span<const iovec> parts) override {
    if (!session_.established()) receive();
    std::size_t taken = 0;
    while (flush() && session_.established()) {
      const std::size_t before = taken;
      for (std::size_t record = 0; record < kRecordsAtOnce; ++record) {
        taken += write_record(parts, taken);
      }
      if (taken == before) break;
      session_.take_output(output_);
    }
    return taken;
  }

  std::size_t read(std::span<const iovec> parts) override {
    flush();
    std::size_t given = 0;
    for (const iovec& part : parts) {
      std::span room(static_cast<std::byte*>(part.iov_base), part.iov_len);
      while (!room.empty()) {
        if (!may_have_more_ && !receive()) return given;
        const std::size_t got = session_.read(room);
        may_have_more_ = got == room.size();
        given += got;
        room = room.subspan(got);
        // Another system call would most likely find nothing.
        if (!may_have_more_ && !inner_had_more_) return given;
      }
    }
    return given;
  }

  bool ended() const override { return session_.failed() || (inner_->ended() && !may_have_more_); }
  std::string failure() const override {
    return session_.failed() ? "TLS: " + session_.failure() : inner_->failure();
  }

  // A record is of no use without its last byte.
  std::size_t unsent() override {
    flush();
    return with_partial_record(inner_->unsent());
  }
  std::size_t unacknowledged() override { return with_partial_record(inner_->unacknowledged()); }
  bool sends_at_once() const override { return output_.empty() && inner_->sends_at_once(); }

  int descriptor() const override { return inner_->descriptor(); }

  std::uint32_t prepare_to_sleep(bool wants_room) override {
    may_have_more_ = may_have_more_ && session_.can_read();
    if (may_have_more_ || session_.failed()) return 0;
    return inner_->prepare_to_sleep(!output_.empty() || (wants_room && session_.established()));
  }

 private:
  std::size_t with_partial_record(std::size_t of_inner) const {
    const std::size_t bytes = of_inner + output_.size() - flushed_;
    return bytes == 0 ? 0 : bytes + kRecordBytes;
  }

  /// From `offset` in the parts. A header shares its record with the start of its body.
  std::size_t write_record(std::span<const iovec> parts, std::size_t offset) {
    std::array<std::byte, kRecordBytes> joined;
    std::size_t count = 0;
    for (const iovec& part : parts) {
      const std::size_t skipped = std::min(offset, part.iov_len);
      offset -= skipped;
      const ByteSpan bytes(static_cast<const std::byte*>(part.iov_base) + skipped,
                           std::min(part.iov_len - skipped, kRecordBytes - count));
      if (bytes.size() == kRecordBytes) return encrypt(bytes);
      std::ranges::copy(bytes, joined.begin() + static_cast<std::ptrdiff_t>(count));
      count += bytes.size();
    }
    return count == 0 ? 0 : encrypt({joined.data(), count});
  }

  std::size_t encrypt(ByteSpan plain) {
    if (++records_ % kMostRecords == 0) session_.update_key();
    session_.write(plain);
    return plain.size();
  }

  /// True if nothing is left to write.
  bool flush() {
    if (output_.empty()) return true;
    flushed_ += inner_->write(std::array{iovec{&output_[flushed_], output_.size() - flushed_}});
    if (flushed_ != output_.size()) return false;
    output_ = Bytes();
    flushed_ = 0;
    return true;
  }

  /// False if nothing has arrived.
  bool receive() {
    if (session_.failed()) return false;
    Bytes input(kRecordsAtOnce * kRecordBytes);
    const std::size_t got = inner_->read(std::array{iovec{input.data(), input.size()}});
    inner_had_more_ = got == input.size();
    if (got == 0) return false;
    const bool shaking_hands = !session_.established();
    session_.feed({input.data(), got});
    may_have_more_ = true;
    if (shaking_hands) session_.take_output(output_);
    flush();
    return true;
  }

  std::unique_ptr<Stream> inner_;
  TlsSession session_;
  Bytes output_;
  std::size_t flushed_ = 0;
  std::uint64_t records_ = 0;
  bool may_have_more_ = false;  ///< Whether the session may hold bytes that read() has yet to give.
  bool inner_had_more_ = false;
};

}  // namespace

std::unique_ptr<Stream> make_tls_stream(std::unique_ptr<Stream> inner, TlsSession::Role role,
                                        const Digest& key) {
  return std::make_unique<TlsStream>(std::move(inner), role, key);
}

}  // namespace closeranks::internal
