#include "runtime/recording/call_record.hpp"

#include "base/dtype.hpp"
#include "base/text.hpp"

namespace closeranks::internal {
namespace {

bool carries_users_array(Collective collective) { return collective < Collective::barrier; }

std::string amount_in(const CallRecord& record) {
  const std::size_t size = item_size(record.dtype);
  return size == 0 ? concat(record.bytes, " bytes")
                   : concat(record.bytes / size, " ", name_of(record.dtype));
}

}  // namespace

CallRecord CallRecord::of(const Call& call, int rank) {
  const Pieces& pieces = call.input_form(rank) == Form::none ? call.output : call.input;
  CallRecord record = of(call.collective, first_array(pieces));
  for (std::size_t index = 1; index < pieces.list().size(); ++index) {
    record.bytes += pieces.list()[index].count() * pieces.list()[index].item_size();
  }
  if (!carries_users_array(call.collective)) record.bytes = 0;
  return record;
}

const char* CallRecord::name() const {
  return kind == Kind::send ? "send" : kind == Kind::recv ? "recv" : traits_of(collective).name;
}

std::string CallRecord::text(const std::vector<int>& members) const {
  if (internal()) return name();
  if (kind == Kind::collective) {
    return concat("#", number, " ", name(),
                  carries_users_array(collective) ? concat("(", amount_in(*this), ")") : "");
  }
  const bool listed = peer >= 0 && peer < std::ssize(members);
  return concat(name(), "(", amount_in(*this), kind == Kind::send ? " to " : " from ",
                peer < 0 ? "any rank" : name_ranks({listed ? members[peer] : peer}), ", tag ", tag,
                ")");
}

std::string CallRecord::common_text() const {
  if (kind != Kind::collective) return text();
  if (failed) return concat("#", number, " (failed)");
  const Traits& traits = traits_of(collective);
  const bool same_size_on_all = traits.reduces || traits.output == Form::array;
  return same_size_on_all && !traits.pairwise ? text() : concat("#", number, " ", name());
}

}  // namespace closeranks::internal
