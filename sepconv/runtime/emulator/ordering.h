// Which of two threads' accesses comes first, where no block-wide barrier lies between them. A
// thread that passes a counter or a smaller barrier learns how far the others had come.
#pragma once

#include <vector>

namespace sepconv::machine {

// For each thread, the time of its last step that is known to be over
using Knowledge = std::vector<int>;

void forget_order();  // at the start of a block
int current_time();

// These are for the running thread.
void tell(Knowledge& others);
void learn(const Knowledge& others);
bool knows_of(int thread, int time);

}  // namespace sepconv::machine
