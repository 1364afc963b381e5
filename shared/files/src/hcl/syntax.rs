//! Parses HCL 1 text into a tree whose nodes know their lines.

use pillion_schemas::decode::MAX_DEPTH;
use serde_json::{Number, Value};

/// An error is a line and what is wrong there. It never quotes a value, which may be a token.
pub(super) type Error = (u64, String);

pub(super) struct Node {
    pub(super) line: u64,
    pub(super) shape: Shape,
}

pub(super) enum Shape {
    Scalar(Value),
    List(Vec<Node>),
    Block(Vec<(String, Node)>),
}

pub(super) struct Parser<'a> {
    rest: &'a str,
    line: u64,
}

impl<'a> Parser<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self { rest: text, line: 1 }
    }

    pub(super) fn file(mut self) -> Result<Node, Error> {
        Ok(Node { line: 1, shape: self.fields(0, None)? })
    }

    pub(super) fn starts_with_a_field(mut self) -> bool {
        self.skip().is_ok() && !self.word().is_empty() && self.rest.trim_start().starts_with(['=', '{'])
    }

    fn error(&self, problem: impl Into<String>) -> Error {
        (self.line, problem.into())
    }

    fn take(&mut self, bytes: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(bytes);
        self.rest = rest;
        self.line += taken.matches('\n').count() as u64;
        taken
    }

    fn take_while(&mut self, holds: impl Fn(char) -> bool) -> &'a str {
        self.take(self.rest.find(|c| !holds(c)).unwrap_or(self.rest.len()))
    }

    fn eat(&mut self, text: &str) -> bool {
        self.rest.starts_with(text) && !self.take(text.len()).is_empty()
    }

    fn word(&mut self) -> &'a str {
        self.take_while(|c| c.is_alphanumeric() || "_-.+".contains(c))
    }

    /// Passes over white space and comments.
    fn skip(&mut self) -> Result<(), Error> {
        loop {
            self.take_while(char::is_whitespace);
            if self.eat("#") || self.eat("//") {
                self.take_while(|c| c != '\n');
            } else if self.eat("/*") {
                self.take(self.rest.find("*/").ok_or_else(|| self.error("the comment is never closed"))? + 2);
            } else {
                return Ok(());
            }
        }
    }

    /// Parses fields up to the `}` of the block that began on the line `opened`, or else to the end of the file.
    fn fields(&mut self, depth: usize, opened: Option<u64>) -> Result<Shape, Error> {
        let mut fields = Vec::new();
        loop {
            self.skip()?;
            match opened {
                None if self.rest.is_empty() => break,
                Some(line) if self.rest.is_empty() => return Err((line, "this `{` is never closed".into())),
                Some(_) if self.eat("}") => break,
                _ => fields.push(self.field(depth)?),
            }
            self.skip()?;
            self.eat(",");
        }
        Ok(Shape::Block(fields))
    }

    fn field(&mut self, depth: usize) -> Result<(String, Node), Error> {
        self.check_depth(depth)?;
        let line = self.line;
        let key = if self.eat("\"") { self.string()? } else { self.word().into() };
        if key.is_empty() {
            return Err(self.error("expected a field's name"));
        }
        self.skip()?;
        let shape = if self.eat("=") || self.rest.starts_with('{') {
            self.value(depth + 1)?.shape
        } else if self.line == line && self.rest.starts_with(|c: char| c == '"' || c.is_alphabetic()) {
            Shape::Block(vec![self.field(depth + 1)?])
        } else {
            return Err((line, "expected `=` or `{` after a field's name".into()));
        };
        Ok((key, Node { line, shape }))
    }

    fn check_depth(&self, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH { Err(self.error(format!("nested deeper than {MAX_DEPTH} levels"))) } else { Ok(()) }
    }

    fn value(&mut self, depth: usize) -> Result<Node, Error> {
        self.check_depth(depth)?;
        self.skip()?;
        let line = self.line;
        let shape = if self.eat("{") {
            self.fields(depth, Some(line))?
        } else if self.eat("[") {
            self.list(depth, line)?
        } else if self.eat("\"") {
            Shape::Scalar(self.string()?.into())
        } else if self.eat("<<") {
            Shape::Scalar(self.heredoc()?.into())
        } else {
            Shape::Scalar(
                literal(self.word()).ok_or_else(|| self.error("expected a value; text goes in double quotes"))?,
            )
        };
        Ok(Node { line, shape })
    }

    fn list(&mut self, depth: usize, opened: u64) -> Result<Shape, Error> {
        let mut items = Vec::new();
        loop {
            self.skip()?;
            if self.eat("]") {
                return Ok(Shape::List(items));
            } else if self.rest.is_empty() {
                return Err((opened, "this `[` is never closed".into()));
            }
            items.push(self.value(depth + 1)?);
            self.skip()?;
            if !self.eat(",") && !self.rest.is_empty() && !self.rest.starts_with(']') {
                return Err(self.error("expected `,` or `]`"));
            }
        }
    }

    /// Parses what follows an opening quote. Inside `${...}`, everything stands as it is written.
    fn string(&mut self) -> Result<String, Error> {
        let (mut text, mut braces) = (String::new(), 0);
        loop {
            let next = self.rest.chars().next().filter(|c| *c != '\n');
            let next = next.ok_or_else(|| self.error("the text has no closing quote"))?;
            self.take(next.len_utf8());
            match next {
                '{' if braces > 0 || text.ends_with('$') => braces += 1,
                '}' if braces > 0 => braces -= 1,
                '"' if braces == 0 => return Ok(text),
                '\\' if braces == 0 => {
                    text.push(self.escape().ok_or_else(|| self.error("unknown escape; write a backslash as two"))?);
                    continue;
                }
                _ => {}
            }
            text.push(next);
        }
    }

    fn escape(&mut self) -> Option<char> {
        let letter = self.rest.chars().next().filter(char::is_ascii_graphic)?;
        self.take(1);
        let digits = match letter {
            'x' => 2,
            'u' => 4,
            'U' => 8,
            _ => return "abfnrtv\\\"".find(letter).and_then(|at| "\x07\x08\x0c\n\r\t\x0b\\\"".chars().nth(at)),
        };
        let code = u32::from_str_radix(self.rest.get(..digits)?, 16).ok()?;
        self.take(digits);
        char::from_u32(code)
    }

    /// Parses what follows `<<`. With a dash, the lines lose the closing word's indentation. With none, Consul keeps
    /// that indentation at the end of the text.
    fn heredoc(&mut self) -> Result<String, Error> {
        let opened = self.line;
        let indented = self.eat("-");
        let end = self.word();
        if end.is_empty() || !self.take_while(|c| c != '\n').trim().is_empty() {
            return Err(self.error("a heredoc opens with one word, which ends its line"));
        }
        let mut lines = Vec::new();
        while self.eat("\n") {
            let line = self.take_while(|c| c != '\n').trim_end_matches('\r');
            if line.trim() == end {
                let indentation = &line[..line.len() - line.trim_start().len()];
                let (margin, tail) = if indented { (indentation, "") } else { ("", indentation) };
                let margin = if lines.iter().all(|line: &&str| line.starts_with(margin)) { margin } else { "" };
                return Ok(lines.iter().flat_map(|line| [&line[margin.len()..], "\n"]).chain([tail]).collect());
            }
            lines.push(line);
        }
        Err((opened, "the heredoc is never closed".into()))
    }
}

fn literal(word: &str) -> Option<Value> {
    let whole = match word.strip_prefix('0') {
        Some(hex) if hex.starts_with(['x', 'X']) => i64::from_str_radix(&hex[1..], 16).ok(),
        Some(octal) if octal.starts_with(|c: char| c.is_ascii_digit()) => Some(i64::from_str_radix(octal, 8).ok()?),
        _ => word.parse().ok(),
    };
    let fraction = || Number::from_f64(word.parse().ok()?).map(Value::from);
    word.parse::<bool>().ok().map(Value::from).or(whole.map(Value::from)).or_else(fraction)
}
