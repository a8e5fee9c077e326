#include "kernels/kv_pages.h"

#include <algorithm>

namespace amx {

void write_pages(const KvPages& pages, Matrix<const float> kv, std::span<const TokenStore> stores,
                 std::span<const PageCopy> copies, const Executor& executor) {
  const size_t size = pages.head_size;
  const Range heads{0, kv.columns / size};
  // A decoding step's few tokens are not worth another thread's attention.
  const size_t parts = stores.size() < kPageTokens ? 1 : std::min<size_t>(heads.size(), 4);
  executor.for_each(parts, [&](size_t part) {
    const Range own = heads.share(part, parts);
    for (size_t head = own.begin; head < own.end; ++head) {
      const bool is_encoded = pages.encoded_floats > 0 && head < pages.kv_heads;
      for (const auto& [token, page, slot] : stores) {
        std::copy_n(kv[token] + head * size, size, pages.head(page, slot, head));
        // No page becomes full in any other way.
        if (is_encoded && slot + 1 == kPageTokens) pages.encoded(page, head).clear();
      }
      for (const auto& [from, to, slots] : copies)
        std::copy_n(pages.head(from, 0, head), slots * size, pages.head(to, 0, head));
    }
  });
}

}  // namespace amx
