#include "api/table.h"

#include <algorithm>
#include <ranges>

#include "api/rows.h"
#include "host/error.h"
#include "support/plan_sort.h"

namespace fa {
namespace {

using std::string;

const Family& family_of(const Call& call) {
  const int sm = call.device.sm;
  for (const Family& family : kFamilies) {
    const bool runs = family.first_sm <= sm && sm <= family.last_sm;
    if (call.attention.family == FA_AUTO ? !runs : call.attention.family != family.id) continue;
    if (runs) return family;
    throw Failure{FA_INVALID, string("the ") + kFamilyNames[family.id] +
                                  " kernels do not run on sm_" + std::to_string(sm) +
                                  "; unset FLASH_ATTN_BACKEND"};
  }
  throw Failure{FA_NO_CODE, "the library has no code for this GPU"};
}

int head_size(const Call& call) { return std::max(call.pass.head_dim, call.pass.value_dim); }

bool is_open(const Family& family, const auto& row) {
  return row.family == family.rows[0] || row.family == family.rows[1];
}

bool fits(const Call& call, const auto& row) {
  return row.elements >> call.element() & 1 && head_size(call) <= row.sizes.back() &&
         !(call.features & ~row.features);
}

Needs needs_of(const Call& call, const Family& family, const auto& row) {
  const int size = call.has(kQv) ? 64 : *std::ranges::lower_bound(row.sizes, head_size(call));
  const int limit = family.most_shared_bytes;
  return {.family = row.family,
          .role = row.role,
          .element = call.element(),
          .size = size,
          .narrow_value = size == 192 && call.pass.value_dim <= 128,
          .latent = call.has(kQv),
          .variant = call.features & row.variants,
          .shared_bytes = limit ? limit : call.device.shared_bytes_per_block};
}

// Names what rules out the family's rows, one property of the call after another.
template <class AnyCall>
Failure refusal(const Call& call, const Family& family, std::span<const Row<AnyCall>> rows) {
  std::vector<Row<AnyCall>> left(rows.begin(), rows.end());
  std::erase_if(left, [&](const auto& row) { return !is_open(family, row); });
  string lack;
  const auto narrow = [&](const string& what, auto lacks) {
    if (std::erase_if(left, lacks)) lack += (lack.empty() ? "" : " with ") + what;
  };
  const int64_t element = call.element();
  narrow(kElements[element].name, [&](const auto& row) { return !(row.elements >> element & 1); });
  narrow("head size " + std::to_string(head_size(call)),
         [&](const auto& row) { return row.sizes.back() < head_size(call); });
  for (size_t bit = 0; bit < std::size(kFeatureNames); ++bit) {
    if (!call.has(1 << bit)) continue;
    narrow(kFeatureNames[bit], [&](const auto& row) { return !(row.features >> bit & 1); });
  }
  return {FA_UNSUPPORTED,
          string("the ") + kFamilyNames[family.id] + " family has no kernels for " + lack};
}

// A build for other GPUs lacks a family, and then a later row serves. A build flag makes a call
// fail instead, unless the row is optional: it should not run slower without a word.
bool is_available(const Call& call, const auto& row, const Needs& needs) {
  if (row.optional) return try_kernel(needs);
  return call.attention.family == row.family || is_targeted(needs);
}

// Null if none fits. Later rows are looked at only while an earlier one needs its rival.
template <class AnyCall>
const Row<AnyCall>* first_row(std::span<const Row<AnyCall>> rows, const AnyCall& call,
                              const Family& family) {
  const auto row = std::ranges::find_if(
      rows, [&](const auto& each) { return is_open(family, each) && fits(call, each); });
  if (row == rows.end()) return nullptr;
  const auto is_built = [&] { return is_available(call, *row, needs_of(call, family, *row)); };
  if (!row->pays && is_built()) return &*row;
  const Row<AnyCall>* rival = first_row<AnyCall>({row + 1, rows.end()}, call, family);
  return !rival || (row->pays && row->pays(call, rival->family) && is_built()) ? &*row : rival;
}

template <class AnyCall>
const Row<AnyCall>& row_for(std::span<const Row<AnyCall>> rows, const AnyCall& call,
                            const Family& family) {
  if (const Row<AnyCall>* row = first_row(rows, call, family)) return *row;
  throw refusal(call, family, rows);
}

// A mask counts a repeated entry once, and the kernels that gather count it twice. So those get no
// repeats if the other pass of the call might take a mask.
template <class AnyCall>
void plan_with_indices(const Row<AnyCall>& row, AnyCall call, const Needs& needs, Plan& plan) {
  if (!(row.features & kBlockMask) && portable::may_train_under_mask(call)) {
    call.indices = plan_distinct_indices(call, plan);
  }
  row.plan(call, needs, plan);
}

// A kernel checks the pages of its band, unless indices or a bias may hide some. The latent kernel
// checks those that it gathers.
bool needs_page_check(const Call& call, Role role) {
  if (!call.has(kPages)) return false;
  if (call.has(kIndices)) return role != Role::kChosenLatentForward;
  return call.masks.bias.data && !call.has(kBlockMask);
}

template <class AnyCall>
Plan plan_by(std::span<const Row<AnyCall>> rows, const AnyCall& call, void* workspace) {
  const Family& family = family_of(call);
  Plan plan(workspace);
  const auto is_short = [&](const AnyCall& part) {
    const Role role = row_for(rows, part, family).role;
    return role == Role::kShortForward || role == Role::kShortBackward;
  };
  plan_by_length(call, plan, is_short, [&](const AnyCall& part) {
    const Row<AnyCall>& row = row_for(rows, part, family);
    plan.family = kFamilyNames[row.family == family.rows[0] ? family.id : row.family];
    const Needs needs = needs_of(part, family, row);
    part.has(kIndices) ? plan_with_indices(row, part, needs, plan) : row.plan(part, needs, plan);
    if (needs_page_check(part, row.role)) plan_page_check(part, plan);
  });
  return plan;
}

// The names of the bits that are set.
string listed(unsigned bits, const auto& names) {
  string text;
  for (const char* name : names) {
    if (bits & 1) text += (text.empty() ? "" : ", ") + string(name);
    bits >>= 1;
  }
  return text;
}

string line_of(const auto& row) {
  return kernel_stem(row.family, row.role) + '\t' +
         listed(row.elements, std::views::transform(kElements, &ElementTraits::name)) + '\t' +
         std::to_string(row.sizes.back()) + '\t' + listed(row.features, kFeatureNames) + '\t' +
         row.when + '\n';
}

}  // namespace

Plan make_plan(const ForwardCall& call, void* workspace) {
  return plan_by<ForwardCall>(rows::kForward, call, workspace);
}

Plan make_plan(const BackwardCall& call, void* workspace) {
  return plan_by<BackwardCall>(rows::kBackward, call, workspace);
}

string table_text() {
  string text;
  for (const auto& row : rows::kForward) text += line_of(row);
  for (const auto& row : rows::kBackward) text += line_of(row);
  return text;
}

}  // namespace fa
