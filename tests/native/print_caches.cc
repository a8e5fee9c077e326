// For test_caches.py: print_caches FOLDER CPU...
#include <iostream>
#include <vector>

#include "kernels/cpu.h"

int main(int count, char** arguments) {
  std::vector<int> cpus;
  for (int i = 2; i < count; ++i) cpus.push_back(std::stoi(arguments[i]));
  const auto [l1, l2, all] = amx::read_caches(arguments[1], cpus);
  std::cout << l1.share() << ' ' << l2.share() << ' ' << l2.threads << ' ' << all;
}
