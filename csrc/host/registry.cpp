#include "host/registry.h"

#include <array>
#include <list>
#include <string_view>
#include <tuple>

#include "host/error.h"

namespace fa {
namespace {

constexpr std::array kRoleNames = {"portable_forward",
                                   "portable_decode",
                                   "portable_backward_keys",
                                   "portable_backward_queries",
                                   "hopper_forward",
                                   "hopper_transpose",
                                   "hopper_backward_fused",
                                   "hopper_backward_keys",
                                   "hopper_backward_queries",
                                   "zero_counter",
                                   "append",
                                   "merge",
                                   "backward_prepare",
                                   "convert"};
static_assert(kRoleNames.size() == size_t(Role::kConvert) + 1, "Each role has a name.");
constexpr std::array kElementNames = {"fp16", "bf16", "e4m3"};

std::list<Entry>& entries(Role role, fa_element element) {
  static std::list<Entry> all[kRoleNames.size()][kElementNames.size()];
  return all[size_t(role)][element];
}

// The build joins with underscores the flags that left out a kernel: _FP16_HDIM64_.
#define FA_QUOTE(words) #words
#define FA_TEXT(macro) FA_QUOTE(macro)
constexpr std::string_view kDisabled = FA_TEXT(FA_DISABLED);

void require_enabled(const std::string& flag, const std::string& feature) {
  if (kDisabled.find('_' + flag + '_') == kDisabled.npos) return;
  throw Failure{FA_NOT_BUILT, "this build has no kernels for " + feature +
                                  ": it was made with FLASH_ATTENTION_DISABLE_" + flag};
}

}  // namespace

Entry::Entry(const Kernel& kernel) : Kernel(kernel) {
  using std::to_string;
  name = std::string(kRoleNames[size_t(role)]) + '_' + kElementNames[element] + "_d" +
         to_string(head_dim);
  if (value_dim != head_dim) name += 'v' + to_string(value_dim);
  if (modified) name += "_modified";
  name += '_' + to_string(queries) + 'x' + to_string(keys);
}

bool register_kernel(const Kernel& kernel) {
  entries(kernel.role, kernel.element).emplace_back(kernel);
  return true;
}

std::string kernel_names() {
  std::string names;
  for (size_t role = 0; role < kRoleNames.size(); ++role) {
    for (size_t element = 0; element < kElementNames.size(); ++element) {
      for (const Entry& entry : entries(Role(role), fa_element(element)))
        names += entry.name + '\n';
    }
  }
  return names;
}

void require_built(const fa_attention& call, const Needs& needs, bool backward) {
  if (kDisabled == "_") return;
  const std::string size = std::to_string(needs.dim_class);
  if (backward) require_enabled("BACKWARD", "the backward pass");
  if (call.element == FA_FP16) require_enabled("FP16", "float16");
  if (call.element == FA_E4M3) require_enabled("FP8", "float8");
  require_enabled("HDIM" + size, "head sizes of the class " + size);
  if (needs.narrow_value) require_enabled("HDIMDIFF192", "head size 192 with value size 128");
  if (call.softcap > 0) require_enabled("SOFTCAP", "softcap");
  if (call.alibi_slopes) require_enabled("ALIBI", "ALiBi");
  if (call.dropout > 0) require_enabled("DROPOUT", "dropout");
  if (call.scale <= 0) require_enabled("ALIBI", "a scale that is not positive");
}

const Entry* try_kernel(Role role, const Needs& needs) {
  // A modified kernel of the portable family serves plain scores too, where it is the only one.
  const auto rank = [&](const Entry& e) {
    return std::tuple(e.modified == needs.modified, -e.value_dim, (e.queries > 128) == needs.tall,
                      e.shared_bytes);
  };
  const Entry* best = nullptr;
  for (const Entry& entry : entries(role, needs.element)) {
    const bool fits = entry.head_dim == needs.dim_class &&
                      (entry.value_dim == entry.head_dim || needs.narrow_value) &&
                      entry.modified >= needs.modified && entry.shared_bytes <= needs.shared_bytes;
    if (fits && (!best || rank(entry) > rank(*best))) best = &entry;
  }
  return best;
}

const Entry& find_kernel(Role role, const Needs& needs) {
  if (const Entry* entry = try_kernel(role, needs)) return *entry;
  throw Failure{FA_NO_CODE, std::string("this build has no ") + kRoleNames[size_t(role)] +
                                " kernel for " + kElementNames[needs.element] + " on this GPU"};
}

const Entry& support_kernel(Role role, fa_element element) {
  return entries(role, element).front();
}

}  // namespace fa
