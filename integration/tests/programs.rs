//! The quick, seeded set of random programs. `soak` runs more.

use fencework_integration::lab::Watchdog;
use fencework_integration::programs::{self, Coverage, Engine, Program};

/// Runs the first programs, and returns what they have done.
fn agree(engine: Engine, programs: u64, has_fault: bool) -> Coverage {
    let _watchdog = Watchdog::new(std::time::Duration::from_secs(600), move || {
        format!("a program on {engine:?}")
    });
    let mut coverage = Coverage::default();
    for seed in 0..programs {
        let outcome = match std::env::var_os("TEST_NO_SHRINK") {
            Some(_) => programs::run(&Program::new(seed, has_fault), engine),
            None => programs::check(seed, engine, has_fault),
        };
        for log in outcome.unwrap_or_else(|error| panic!("seed {seed}: {error:?}")) {
            coverage.add(&log);
        }
    }
    coverage
}

macro_rules! sets {
    ($($module:ident: $engine:ident, $programs:literal;)*) => {$(
        mod $module {
            #[test]
            fn programs_agree_with_the_interpreter_and_reach_every_kind_of_step() {
                let coverage = super::agree(super::Engine::$engine, $programs, false);
                assert_eq!(coverage.missing(super::Engine::$engine), [""; 0]);
            }

            #[test]
            fn faults_follow_the_data() {
                super::agree(super::Engine::$engine, $programs, true);
            }
        }
    )*};
}

sets! {
    sim: Sim, 2000;
    host: Host, 1000;
    cuda: Cuda, 1000;
}

#[test]
fn one_seed_gives_one_run() -> anyhow::Result<()> {
    // With a fault, or a tight capacity, outcomes depend on the schedule.
    for program in
        (0..500).map(|seed| Program::new(seed, seed % 2 == 0)).filter(Program::is_single_threaded)
    {
        let [first, second] =
            [(); 2].map(|()| programs::run(&program, Engine::Sim).map(|logs| logs[0].to_string()));
        assert_eq!(first?, second?);
    }
    Ok(())
}

#[test]
fn what_fits_under_one_schedule_fits_under_all() -> anyhow::Result<()> {
    let mut refusals = 0;
    for seed in (0..1500).filter(|&seed| Program::new(seed, false).has_a_fixed_fit()) {
        let program = Program::new(seed, false);
        let fits = |engine, schedule| {
            programs::run_under(&program, engine, schedule).map(|logs| logs[0].fits())
        };
        let expected = fits(Engine::Host, 0)?;
        refusals += expected.iter().flatten().filter(|fits| !**fits).count();
        for (schedule, engine) in
            (seed..).zip([Engine::Sim, Engine::Sim, Engine::Host, Engine::Cuda])
        {
            assert_eq!(fits(engine, schedule)?, expected, "seed {seed} on {engine:?}");
        }
    }
    assert!(refusals > 300, "{refusals}");
    Ok(())
}
