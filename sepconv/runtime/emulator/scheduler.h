// What counters need of the scheduler, and it of them.
#pragma once

namespace sepconv::machine {

void sleep_until_woken();
void wake_sleepers();
void forget_counters();  // at the start of a block

}  // namespace sepconv::machine
