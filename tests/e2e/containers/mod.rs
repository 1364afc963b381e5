//! pillion's own images, at the tag in `PILLION_TAG`. `tests/in-containers` builds them and runs these tests.

mod chaos;
mod damage;
mod faults;
mod judge;
mod losses;
mod observer;
mod pod;
mod publisher;
mod rig;
mod stack;

fn tag() -> String {
    std::env::var("PILLION_TAG").expect("run this with tests/in-containers")
}
