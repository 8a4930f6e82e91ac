// Signatures show only that ranks disagree. To say how, each rank then publishes its call as text.

#include "collectives/check/mismatch.hpp"

#include <algorithm>
#include <map>
#include <sstream>

#include "base/dtype.hpp"
#include "base/text.hpp"
#include "collectives/check/validate.hpp"
#include "collectives/multihost/leader_all_gather.hpp"

namespace closeranks::internal {
namespace {

using Fields = std::map<std::string, std::string>;

std::string size_text(const Region& region, bool flat) {
  return flat ? concat("count ", region.extent(0)) : concat("shape ", shape_text(region.shape()));
}

void describe_transfers(const char* direction, Form form, const Call& call, const Pieces& pieces,
                        int size, Fields& fields) {
  for_each_region(form, pieces, size, [&](int index, const Region& region) {
    const int other = form == Form::array ? call.root : index;
    fields[concat(direction, other)] = size_text(region, first_array(pieces).flat());
  });
}

void describe_pieces(const Call& call, int size, Fields& fields) {
  const Pieces& pieces = call.traits().input == Form::pieces ? call.input : call.output;
  const int axis = axis_of(pieces);
  fields["dim"] = concat(axis);
  std::vector<std::int64_t> splits;
  std::vector<std::string> shapes;
  for_each_region(Form::pieces, pieces, size, [&](int /*rank*/, const Region& region) {
    splits.push_back(region.extent(axis));
    shapes.push_back(shape_text(region.shape()));
  });
  const bool flat = first_array(pieces).flat();
  if (pieces.list().empty() && pieces.splits().empty()) {
    fields["splits"] = "none";
    fields["count"] = concat(call.input.whole().count());
    if (!flat) fields["shape"] = shape_text(Region(call.input.whole()).shape());
    return;
  }
  fields["splits"] = concat("[", join(splits), "]");
  if (!flat) fields["shape"] = concat("pieces of ", join(shapes));
}

Fields fields_of(const ValidatedCall& validated, int rank, int size) {
  const Call& call = validated.call;
  const Traits& traits = call.traits();
  Fields fields{{"collective", traits.name}};
  fields["context"] = call.purpose.empty() ? "a plain call" : call.purpose;
  if (!validated.rejection.empty()) fields["rejection"] = validated.rejection;
  if (call.custom) fields.merge(call.custom->fields());
  if (!validated.rejection.empty() || traits.input == Form::none) return fields;

  const Array& array = first_array(call.input_form(rank) == Form::none ? call.output : call.input);
  fields.try_emplace("device", "the host");
  fields["dtype"] = ItemType::of(array).text();
  fields["op"] = name_of(call.reduction.op);
  fields["wire"] = name_of(call.wire);
  fields["coalesced tensors"] = validated.batch.empty() ? "none" : validated.batch;
  fields["root"] = concat(call.root);
  if (traits.pairwise) {
    if (call.collective == Collective::all_to_all) fields["dim"] = concat(axis_of(call.input));
    describe_transfers("to ", call.input_form(rank), call, call.input, size, fields);
    describe_transfers("from ", call.output_form(rank), call, call.output, size, fields);
  } else if (traits.input == Form::pieces || traits.output == Form::pieces) {
    describe_pieces(call, size, fields);
  } else {
    fields["count"] = concat(array.count());
  }
  if (validated.coalesced) {
    for (const char* of_the_members : {"dtype", "count"}) fields.erase(of_the_members);
  }
  return fields;
}

Fields parse(const std::string& description) {
  Fields fields;
  std::istringstream text(description);
  for (std::string name; std::getline(text, name, '\0');) std::getline(text, fields[name], '\0');
  return fields;
}

/// "dtype: ranks 0, 2 passed float32; rank 1 passed int32", or nothing if all passed the same.
std::string compare_field(const std::vector<Fields>& calls, const std::string& name) {
  std::vector<std::pair<std::string, std::vector<int>>> groups;
  for (int rank = 0; rank < std::ssize(calls); ++rank) {
    if (!calls[rank].contains(name)) continue;
    const std::string& value = calls[rank].at(name);
    auto group = std::ranges::find(groups, value, [](const auto& entry) { return entry.first; });
    if (group == groups.end()) group = groups.insert(group, {value, {}});
    group->second.push_back(rank);
  }
  if (groups.size() < 2) return "";
  const char* verb = name == "context" ? " made " : " passed ";
  if (name == "collective") verb = " called ";
  std::vector<std::string> claims;
  claims.reserve(groups.size());
  for (const auto& [value, ranks] : groups)
    claims.push_back(concat(name_ranks(ranks), verb, value));
  return concat(name, ": ", join(claims, "; "));
}

std::string compare_transfers(const std::vector<Fields>& calls) {
  constexpr std::size_t kMostShown = 4;
  std::vector<std::string> claims;
  for (std::size_t source = 0; source < calls.size(); ++source) {
    for (std::size_t target = 0; target < calls.size() && claims.size() < kMostShown; ++target) {
      const auto sent = calls[source].find(concat("to ", target));
      const auto expected = calls[target].find(concat("from ", source));
      if (sent == calls[source].end() || expected == calls[target].end()) continue;
      if (sent->second == expected->second) continue;
      claims.push_back(concat("rank ", source, " sends ", sent->second, " to rank ", target,
                              ", which expects ", expected->second));
    }
  }
  return concat("splits: ", join(claims, "; "));
}

std::string describe(const ValidatedCall& validated, int rank, int size) {
  std::string description;
  for (const auto& [name, value] : fields_of(validated, rank, size)) {
    description += concat(name, '\0', value, '\0');
  }
  return description;
}

struct Disagreement {
  std::string message;
  std::vector<int> rejected;  ///< The ranks that passed a bad argument.
};

Disagreement explain(const std::vector<std::string>& descriptions) {
  std::vector<Fields> calls;
  std::vector<std::string> findings;
  std::vector<int> rejected;
  for (const std::string& description : descriptions) {
    const auto rank = static_cast<int>(calls.size());
    Fields& fields = calls.emplace_back(parse(description));
    if (!fields.contains("rejection")) continue;
    rejected.push_back(rank);
    findings.push_back(concat("rank ", rank, " passed a bad argument to ", fields["collective"],
                              ": ", fields["rejection"]));
  }
  if (!rejected.empty()) return {join(findings, "; "), rejected};

  // Calls that differ in these are different calls, so comparing their arguments would mislead.
  for (const char* name : {"collective", "context"}) {
    if (auto finding = compare_field(calls, name); !finding.empty()) findings.push_back(finding);
  }
  if (!findings.empty())
    return {concat("the ranks disagree on the ", join(findings, "; and on the ")), {}};
  for (const char* name :
       {"device", "dtype", "op", "wire", "root", "dim", "count", "splits", "shape",
        "coalesced tensors", "hidden size", "top-k", "placement", "batch"}) {
    if (auto finding = compare_field(calls, name); !finding.empty()) findings.push_back(finding);
  }
  if (findings.empty()) findings.push_back(compare_transfers(calls));
  return {concat(calls[0]["collective"], ": the ranks disagree on ", join(findings, "; and on ")),
          {}};
}

void offer_description(CollectiveContext& context) {
  const Slots& slots = context.slots();
  const std::size_t room = std::min(slots.capacity(), kLongestMessage / 2 / context.size());
  Bytes text;
  put_list(text, describe(context.validated(), context.rank(), context.size())
                     .substr(0, room - sizeof(std::uint64_t)));
  std::memcpy(slots.outbox(slots.capacity()), text.data(), text.size());
}

}  // namespace

Task report_mismatch(CollectiveContext& context) {
  offer_description(context);
  co_await context.step();
  const Slots& slots = context.slots();
  Bytes of_host;
  for (int local = 0; local < slots.size(); ++local) {
    put_list(of_host, Reader({slots.inbox(local, slots.capacity()), slots.capacity()}).take_list());
  }
  HostBlobs blobs;
  co_await all_gather_by_host(context, of_host, blobs);

  std::vector<std::string> descriptions(context.size());
  for (int host = 0; host < std::ssize(blobs.by_host); ++host) {
    Reader reader(blobs.by_host[host]);
    for (const int rank : context.topology().ranks_on(host)) {
      descriptions[rank] = as_text(reader.take_list());
    }
  }
  Disagreement disagreement = explain(descriptions);
  for (int& rank : disagreement.rejected) rank = context.member(rank);
  throw Mismatch(disagreement.message, disagreement.rejected);
}

}  // namespace closeranks::internal
