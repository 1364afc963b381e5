//! Against moto's EC2 server for real data, and against a fake for what moto does not do: paging,
//! throttling, and regions that are denied or disagree.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;

use parking_lot::Mutex;
use pillion_local::provision::{MOTO, PYTHON};
use pillion_local::{Port, Process, Scratch, command};

struct Generator {
    scratch: Scratch,
    endpoint: String,
}

impl Generator {
    fn new(address: impl std::fmt::Display) -> Self {
        Self { scratch: Scratch::new("pillion-").unwrap(), endpoint: format!("http://{address}") }
    }

    fn path(&self) -> PathBuf {
        self.scratch.path().join("cpus.tsv")
    }

    fn rows(&self) -> Vec<String> {
        std::fs::read_to_string(self.path())
            .unwrap()
            .lines()
            .filter(|line| !line.starts_with('#'))
            .map(Into::into)
            .collect()
    }

    /// Makes a command that has none of the user's own AWS settings.
    fn command(&self) -> Command {
        let mut generator = Command::new(env!("CARGO_BIN_EXE_pillion-ec2-table"));
        generator
            .env_clear()
            .env("HOME", self.scratch.path())
            .env("AWS_ENDPOINT_URL", &self.endpoint)
            .env("AWS_MAX_ATTEMPTS", "3");
        generator.arg("--output").arg(self.path());
        generator
    }

    /// Returns what it printed.
    #[track_caller]
    fn run(&self, arguments: &[&str], code: i32) -> String {
        let output = self
            .command()
            .args(arguments)
            .env("AWS_ACCESS_KEY_ID", "id")
            .env("AWS_SECRET_ACCESS_KEY", "key")
            .output()
            .unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(code), "{said}");
        said
    }
}

/// Starts a fake server. `answer` gets each request's head, in lower case, and its body.
fn fake(answer: impl Fn(&str, &str) -> (u16, String) + Send + 'static) -> Generator {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let generator = Generator::new(listener.local_addr().unwrap());
    let serve = move |socket: TcpStream| {
        let (mut reader, mut head) = (BufReader::new(&socket), String::new());
        while reader.read_line(&mut head)? > 2 {}
        let head = head.to_lowercase();
        let mut body =
            vec![0; head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap_or(0)];
        reader.read_exact(&mut body)?;
        let (status, text) = answer(&head, &String::from_utf8_lossy(&body));
        write!(&socket, "HTTP/1.1 {status} x\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{text}", text.len())
    };
    std::thread::spawn(move || listener.incoming().flatten().for_each(|socket| drop(serve(socket))));
    generator
}

/// Starts a fake EC2 with three enabled regions. `answer` gets the region that a request is signed for, and its page.
fn fake_ec2(answer: impl Fn(&str, &str) -> (u16, String) + Send + 'static) -> Generator {
    fake(move |head, body| {
        assert!(head.contains(&format!("x-amz-content-sha256: {}", pillion_sys::sha256(body.as_bytes()))));
        if body.contains("Action=DescribeRegions&") {
            let region = |(name, opt_in)| {
                format!(
                    "<item><regionName>{name}</regionName><regionEndpoint>x.test</regionEndpoint><optInStatus>{opt_in}</optInStatus></item>"
                )
            };
            let all = [
                ("us-1", "opt-in-not-required"),
                ("eu-1", "opted-in"),
                ("ap-1", "opted-in"),
                ("off-1", "not-opted-in"),
            ];
            return (200, format!("<R><regionInfo>{}</regionInfo></R>", all.map(region).concat()));
        }
        let region = head.split_once("credential=").unwrap().1.split('/').nth(2).unwrap();
        answer(region, body.split('&').find_map(|pair| pair.strip_prefix("NextToken=")).unwrap_or_default())
    })
}

fn page(types: &[(&str, &str)], next: &str) -> (u16, String) {
    let item = |(name, ghz): &(&str, &str)| {
        let clock = if ghz.is_empty() {
            String::new()
        } else {
            format!("<sustainedClockSpeedInGhz>{ghz}</sustainedClockSpeedInGhz>")
        };
        format!(
            "<item><instanceType>{name}</instanceType><processorInfo>{clock}</processorInfo><vCpuInfo><defaultVCpus>2</defaultVCpus></vCpuInfo></item>"
        )
    };
    (
        200,
        format!(
            "<R><instanceTypeSet>{}</instanceTypeSet><nextToken>{next}</nextToken></R>",
            types.iter().map(item).collect::<String>()
        ),
    )
}

fn refusal(status: u16, code: &str) -> (u16, String) {
    (status, format!("<Response><Errors><Error><Code>{code}</Code><Message>No.</Message></Error></Errors></Response>"))
}

#[test]
fn every_page_of_every_enabled_region_is_read_through_throttling() {
    let asked = Mutex::new(Vec::new());
    let generator = fake_ec2(move |region, token| {
        let (request, mut asked) = (format!("{region} {token}"), asked.lock());
        let first_time = !asked.contains(&request);
        asked.push(request);
        match (region, token) {
            ("off-1", _) => refusal(401, "AuthFailure"),
            _ if first_time => refusal(if token.is_empty() { 503 } else { 400 }, "RequestLimitExceeded"),
            (_, "") => page(&[("z1.large", if region == "ap-1" { "2.8" } else { "3.1" })], "a+b/="),
            (_, "a%2Bb%2F%3D") => page(&[], "last"),
            ("eu-1", _) => page(&[("c1.old", ""), ("a1.rare", "2.3")], ""),
            _ => page(&[("c1.old", "")], ""),
        }
    });
    let said = generator.run(&[], 0);
    assert_eq!(
        generator.rows(),
        ["a1.rare\t2\t2300", "c1.old\t2\t-", "z1.large\t2\t3100\teu-1,us-1", "z1.large\t2\t2800\tap-1"]
    );
    assert!(
        said.contains("regions disagree: z1.large") && said.contains("no clock speed or vCPU count: c1.old"),
        "{said}"
    );
}

#[test]
fn a_failed_run_names_the_region_and_leaves_the_old_table_whole() {
    let failures = [
        (refusal(403, "UnauthorizedOperation"), "add `--skip eu-1`: UnauthorizedOperation: No."),
        (refusal(503, "RequestLimitExceeded"), "after 3 tries: RequestLimitExceeded"),
        ((200, "<R><instanceTypeSet><item>".into()), "the answer cannot be read"),
        (page(&[("a.b", "1")], "again"), "go round in a circle"),
        (page(&[], ""), "eu-1 lists no instance types"),
    ];
    for (answer, cause) in failures {
        let generator =
            fake_ec2(move |region, _| if region == "eu-1" { answer.clone() } else { page(&[("a.b", "2")], "") });
        std::fs::write(generator.path(), "old\t1\t1\n").unwrap();
        let said = generator.run(&[], 1);
        assert!(said.contains(cause), "{said}");
        assert_eq!(generator.rows(), ["old\t1\t1"]);
        generator.run(&["--skip", "eu-1"], 0);
        assert_eq!(generator.rows(), ["a.b\t2\t2000"]);
    }
}

#[test]
fn check_fails_on_other_figures_and_not_on_another_date() {
    let generator = fake_ec2(|_, _| page(&[("a.b", "2")], ""));
    for (text, code) in
        [("# 2001-01-01\na.b\t2\t2000\n", 0), ("a.b\t2\t1900\n", 1), ("a.b\t2\t2000\ngone.x\t1\t1\n", 1)]
    {
        std::fs::write(generator.path(), text).unwrap();
        generator.run(&["--check"], code);
        assert_eq!(std::fs::read_to_string(generator.path()).unwrap(), text);
    }
}

#[test]
fn missing_credentials_are_never_sought_from_instance_metadata() {
    static REQUESTS: Mutex<u32> = Mutex::new(0);
    let generator = fake(|_, _| {
        *REQUESTS.lock() += 1;
        (404, String::new())
    });
    // Should it try, this keeps the attempt on loopback, where it is counted.
    let output = generator
        .command()
        .env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &generator.endpoint)
        .env("HTTP_PROXY", &generator.endpoint)
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("no AWS credentials"), "{output:?}");
    assert_eq!(*REQUESTS.lock(), 0);
}

#[tokio::test]
async fn motos_data_gives_the_known_figures() {
    let port = Port::reserve().unwrap();
    let generator = Generator::new(port.address());
    let mut moto = command(PYTHON.find().unwrap());
    moto.args(["-m", "moto.server", "--host", "127.0.0.1", "--port", &port.number.to_string()]);
    moto.env("PYTHONPATH", MOTO.find().unwrap()).env("AWS_EC2_METADATA_DISABLED", "true");
    let mut moto = Process::start("moto", moto, generator.scratch.path()).unwrap();
    moto.wait_until(async || TcpStream::connect(port.address()).is_ok()).await.unwrap();

    // Two regions only, since moto takes seconds for each.
    generator.run(&["--only", "us-east-1", "--only", "eu-west-1"], 0);
    let rows = generator.rows();
    assert!(rows.len() >= 1400 && rows.is_sorted());
    for row in
        ["t2.micro\t1\t2500", "m6g.medium\t1\t2500", "m5.large\t2\t3100", "c5.24xlarge\t96\t3600", "c1.medium\t2\t-"]
    {
        assert!(rows.iter().any(|found| found == row), "{row}");
    }
}
