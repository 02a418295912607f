//! Writes the CUDA C of a `kernel!` around its body.

use std::fmt;

const PRELUDE: &str = include_str!("prelude.cuh");

/// A parameter's name, and its type in CUDA C.
#[derive(Clone, Copy, Debug)]
pub enum Parameter {
    /// A value.
    Scalar(&'static str, &'static str),
    /// A buffer that is read.
    Const(&'static str, &'static str),
    /// A buffer that is written.
    Mut(&'static str, &'static str),
}

/// One kernel, for one choice of its generic types.
#[derive(Clone, Debug)]
pub struct Source {
    /// The function's name in Rust.
    pub name: &'static str,
    /// Each generic type's name, and its type in CUDA C.
    pub generics: Vec<(&'static str, &'static str)>,
    /// In the order of the signature.
    pub parameters: Vec<Parameter>,
    /// Shared definitions.
    pub uses: Vec<&'static str>,
    /// The statements.
    pub body: &'static str,
}

/// A Rust name without its `r#`.
fn plain(name: &str) -> &str {
    name.trim_start_matches("r#")
}

impl Source {
    /// Prefixed, so that a kernel may be called `exp` or `min`.
    pub(super) fn symbol(&self) -> String {
        format!("fencework_kernel_{}", plain(self.name))
    }
}

impl fmt::Display for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, element, constness) = match *self {
            Self::Scalar(name, kind) => return write!(f, "{kind} {}", plain(name)),
            Self::Const(name, element) => (plain(name), element, "const "),
            Self::Mut(name, element) => (plain(name), element, ""),
        };
        // Rust's borrows have ruled out aliasing.
        write!(f, "{constness}{element} *__restrict__ {name}, size_t {name}_len")
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = plain(self.name);
        f.write_str(PRELUDE)?;
        for (index, definitions) in self.uses.iter().enumerate() {
            writeln!(f, "#line 1 \"{name} uses[{index}]\"\n{definitions}")?;
        }
        // After the definitions, since a generic type may be a struct among them.
        for (generic, kind) in &self.generics {
            writeln!(f, "typedef {kind} {generic};")?;
        }
        let parameters: Vec<_> = self.parameters.iter().map(Parameter::to_string).collect();
        writeln!(f, "#line 1 \"{name} signature\"")?;
        writeln!(
            f,
            "extern \"C\" __global__ void {}({}) {{",
            self.symbol(),
            parameters.join(", ")
        )?;
        writeln!(f, "[[maybe_unused]] const size_t tid = fencework_tid();")?;
        writeln!(f, "#line 1 \"{name}\"\n{}\n}}", self.body)
    }
}
